import os
import sys

import pytest

# The references are small, and their idle threads would only spin against the other test processes.
# PyTorch and NumPy follow these. OMP_NUM_THREADS would hold our own pool to one thread too.
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.pop("OMP_NUM_THREADS", None)


def pytest_configure(config):
    config.addinivalue_line("markers", "posix: needs forks, links, pipes or modes; not on Windows")


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Tests, and the processes that they start, share a disk cache that is not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("GRADSMITH_CACHE_MB", raising=False)
        yield


@pytest.fixture(autouse=True)
def distributions_validate():
    """The first `torch.compile` of a process turns their validation off."""
    if (distributions := sys.modules.get("torch.distributions")) is not None:
        distributions.Distribution.set_default_validate_args(True)
