"""Each framework's cases, against the real package, in one process and in two."""

import importlib
import subprocess
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.ranks import ROOT, Launch, cases_in

FRAMEWORKS = ("lightning", "accelerate", "transformers")
MODULES = {name: f"tests.integrations.{name}_cases" for name in FRAMEWORKS}
CASES = [(name, case) for name in FRAMEWORKS for case in cases_in(MODULES[name])]
SETUPS = [
    pytest.param((1, "cpu"), id="one"),
    pytest.param((2, "cpu"), id="two"),
    pytest.param((1, "cuda"), id="cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=SETUPS)
def launch(request, tmp_path_factory):
    installed = [module for name, module in MODULES.items() if find_spec(name)]
    launch = Launch(installed, tmp_path_factory.mktemp("frameworks"), *request.param)
    yield launch
    assert launch.finish() == 0, launch.log()


@pytest.mark.parametrize(("framework", "case"), CASES)
def test_case(launch, framework, case):
    for library in [framework, *["torchdata"] * ("stateful" in case)]:
        if not find_spec(library):  # an import takes seconds, and only the launch needs it
            pytest.importorskip(library)
    launch.check(MODULES[framework], case)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_missing_framework_names_its_extra(framework, monkeypatch):
    for name in (framework, "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"prefetch.integrations.{framework}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'torch-prefetch\[{framework}\]'"):
        importlib.import_module(f"prefetch.integrations.{framework}")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_that_is_too_old_is_refused_at_once(framework, monkeypatch):
    for name in (framework, "pytorch_lightning"):
        old = SimpleNamespace(__version__="0.9.1", __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, old)
    monkeypatch.delitem(sys.modules, f"prefetch.integrations.{framework}", raising=False)
    with pytest.raises(ImportError, match=rf"{framework} \d+\.\d+ or later, and 0\.9\.1 is"):
        importlib.import_module(f"prefetch.integrations.{framework}")


def test_the_package_imports_no_framework():
    code = f"import sys, prefetch.integrations; assert not set({FRAMEWORKS}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
