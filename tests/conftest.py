import os
import signal
import tempfile

import pytest

from splitfire.devices import find_gpus
from splitfire.loading.source import resolve_model
from support.cluster import FULL
from support.stack import MODEL, serve, stressed

STRESSED = bool(os.environ.get("SPLITFIRE_TEST_STRESSED"))

if find_gpus().obstacle:  # Triton looks when it is first imported
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Tests run side by side, and PyTorch's threads spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A background job starts with SIGINT ignored, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not FULL:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """Tests take no setting from the user's shell, and leave nothing in the user's cache."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="splitfire-cache-") as cache:
        for name in [name for name in os.environ if name.startswith(("SPLITFIRE_", "OTEL_"))]:
            patch.delenv(name)
        patch.setenv("SPLITFIRE_CACHE_DIR", cache)
        for name, value in stressed().items() if STRESSED else ():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def model_folder():
    return resolve_model(MODEL)


@pytest.fixture(scope="session")
def stack():
    """One stack with default flags. Tests share it, so they compare counters before and after."""
    with serve() as stack:
        yield stack
