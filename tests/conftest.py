"""The devices that tests run on. tests/simulator/ and tests/dry_cuda/ describe the stand-ins."""

import gc
import inspect
import os
from pathlib import Path

import pytest
import torch

from prefetch.source import watch
from prefetch.transfer.stream import SideStream
from prefetch.vision import kernels
from tests import dry_cuda, simulator

ACCELERATORS = [
    pytest.param("sim:0", marks=pytest.mark.simulated, id="sim"),
    pytest.param("cuda:0", marks=pytest.mark.gpu, id="cuda"),
]
GPU_CYCLES_PER_MS = 2_000_000
FOLDERS_WITH_KERNELS = ("cli", "normalize", "vision")


def pytest_addoption(parser):
    parser.addoption(
        "--simulated",
        action="store_true",
        help="register the simulated device, and run only the tests marked `simulated`",
    )


def pytest_configure(config):
    # Registration cannot be undone and changes `torch.accelerator`, hence a run of its own.
    if config.getoption("--simulated"):
        if not (hook := simulator.missing_hook()):
            simulator.install()
            # Its wrappers round torch's factories would count as the program's impure code.
            named = watch._named
            watch._named = lambda *given: [
                inspect.unwrap(each) if inspect.isfunction(each) else each for each in named(*given)
            ]
        elif os.environ.get("CI"):
            raise pytest.UsageError(f"the simulated device needs {hook}, and CI may not skip it")


def pytest_itemcollected(item):
    if "sim" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.simulated)


def pytest_collection_modifyitems(config, items):
    simulated = config.getoption("--simulated")
    selected, deselected = [], []
    for item in items:
        wanted = bool(item.get_closest_marker("simulated")) == simulated
        (selected if wanted else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected
    if simulated or dry_cuda.active():
        gc.freeze()  # keeps the collection after each test short


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and (hook := simulator.missing_hook()):
        pytest.skip(f"the simulated device needs {hook}")


@pytest.fixture
def sim():
    """The simulated device's records and switches. A race fails the test at teardown."""
    inspector = simulator.Simulator()
    inspector.reset()
    yield inspector
    gc.collect()  # what the test's finalizers do belongs to this test
    inspector.reset()


@pytest.fixture(autouse=True)
def _watch_for_races(request):
    if request.node.get_closest_marker("simulated"):
        request.getfixturevalue("sim")


@pytest.fixture(scope="session")
def started_cuda():
    """The driver keeps descriptors for good, which a leak test must find in its baseline."""
    side, done = torch.cuda.Stream(), torch.cuda.Event(blocking=True)
    with torch.cuda.stream(side):
        torch.zeros(1, pin_memory=True).to("cuda", non_blocking=True).add_(1)
    done.record(side)
    done.synchronize()


@pytest.fixture(autouse=True)
def _start_cuda_before_other_fixtures(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("started_cuda")


@pytest.fixture(scope="session")
def ready_kernels():
    """Without this, whether a kernel or the reference runs would depend on the compiler's pace."""
    kernels.wait()


@pytest.fixture(autouse=True, scope="module")
def _compile_kernels_for_tests_of_images(request):
    if request.path.relative_to(Path(__file__).parent).parts[0] in FOLDERS_WITH_KERNELS:
        request.getfixturevalue("ready_kernels")


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", *ACCELERATORS])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def issued(monkeypatch):
    """Counts the batches that have been sent."""
    sent, hold = [], SideStream.hold
    monkeypatch.setattr(SideStream, "hold", lambda *given: sent.append(1) or hold(*given))
    return sent


@pytest.fixture
def delay(request):
    """`delay(ms=20)` keeps the current stream of the test's device busy for about that long."""
    names = [name for name in ("accelerator", "device") if name in request.fixturenames]
    if names:
        kind = torch.device(request.getfixturevalue(names[0])).type
    else:
        kind = "sim" if request.node.get_closest_marker("simulated") else "cuda"

    def delay(ms=20):
        if kind == "cuda":
            torch.cuda._sleep(int(ms * GPU_CYCLES_PER_MS))
        elif kind == "sim":
            torch.sim.sleep(ms)

    return delay
