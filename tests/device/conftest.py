import subprocess
from pathlib import Path

import pytest

from splitfire import devices


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("driver.c")], check=True)
    return path


@pytest.fixture
def show_gpus(driver, monkeypatch):
    """Gives a function that sets CUDA_VISIBLE_DEVICES on a make-believe machine. GPU n has 80 + n GiB."""

    def show(visible, torch_has_cuda=True):
        monkeypatch.setattr(devices, "_DRIVER", str(driver))
        monkeypatch.setattr(devices, "_torch_has_cuda", lambda: torch_has_cuda)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        devices.find_gpus.cache_clear()

    yield show
    devices.find_gpus.cache_clear()
