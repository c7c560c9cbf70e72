import pytest

from prefetch.compiled.registry import registry
from prefetch.normalize import cpu


@pytest.fixture(params=["Numba kernel", "NumPy (switched off)"])
def cpu_path(request, monkeypatch):
    """Sends even the smallest batch down the path for large ones, in several chunks."""
    monkeypatch.setattr(cpu, "_WORTH_A_KERNEL", 1)
    for name in ("_CACHED", "_TAKEN", "_STREAMED"):
        monkeypatch.setattr(cpu, name, 600)
    if request.param == "Numba kernel":
        pytest.importorskip("numba")
        assert registry.wait("lookup") == {}
    else:
        monkeypatch.setitem(registry, "lookup", "switched off")
    return request.param
