import pytest


@pytest.fixture(autouse=True)
def require_gpu(pytestconfig):
    if not pytestconfig.getoption("gpu"):
        pytest.skip("This needs --gpu.")
