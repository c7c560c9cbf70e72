import pytest

from tests.compiled.support import fresh_kernels


@pytest.fixture(scope="module", params=["fast", "checked"])
def build(request):
    """Runs a test with the code that users get, and with code that checks every access."""
    with fresh_kernels(NUMBA_BOUNDSCHECK=str(int(request.param == "checked"))):
        yield request.param
