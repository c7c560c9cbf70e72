"""Each framework's cases, against the real package, in one process and in two."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.ranks import Launch, cases_in

FRAMEWORKS = ("lightning", "accelerate", "transformers")
MODULES = {name: f"tests.integrations.{name}_cases" for name in FRAMEWORKS}
CASES = [(name, case) for name in FRAMEWORKS for case in cases_in(MODULES[name])]
WORLDS = {"cpu": [1, 2], "cuda": [1]}
SETUPS = [
    pytest.param("cpu", 1, id="one"),
    pytest.param("cpu", 2, id="two"),
    pytest.param("cuda", 1, id="cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module")
def launch_on(tmp_path_factory):
    installed, launches = [name for name in FRAMEWORKS if find_spec(name)], {}
    modules = [MODULES[name] for name in installed]
    libraries = [f"prefetch.integrations.{name}" for name in installed]

    def launch_on(device):
        if device not in launches:
            folder = tmp_path_factory.mktemp("frameworks")
            launches[device] = Launch(modules, folder, WORLDS[device], device, libraries)
        return launches[device]

    yield launch_on
    for launch in launches.values():
        assert launch.finish() == 0, launch.log()


@pytest.mark.parametrize(("framework", "case"), CASES)
@pytest.mark.parametrize(("kind", "world"), SETUPS)
def test_case(launch_on, kind, world, framework, case):
    for library in [framework, *["torchdata"] * ("stateful" in case)]:
        if not find_spec(library):  # an import takes seconds, and only the launch needs it
            pytest.importorskip(library)
    launch_on(kind).check(MODULES[framework], case, world)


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
