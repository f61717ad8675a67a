"""Which back end a worker gets."""

from functools import partial

import pytest
from structlog.testing import capture_logs

from splitfire.config import KernelChoice, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.kernels.choice import ISA_VARIABLE, open_kernels
from splitfire.kernels.cpu import abi
from support.native import BEST


def test_native_is_the_default_and_a_lower_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    assert open_kernels(WorkerConfig()).name == f"native-{BEST}"
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    assert open_kernels(WorkerConfig()).name == "native-portable"
    monkeypatch.setenv(ISA_VARIABLE, "mmx")
    with pytest.raises(ConfigError, match=f"{ISA_VARIABLE} is 'mmx'"):
        open_kernels(WorkerConfig())


def test_without_the_library_the_reference_serves_with_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(abi, "library", partial(abi.library, tmp_path / "missing.so"))
    with capture_logs() as logs:
        assert open_kernels(WorkerConfig(threads=1)).name == "reference"
    assert "install a C++ compiler" in logs[0]["event"]
    with pytest.raises(ConfigError, match="native kernels are missing"):
        open_kernels(WorkerConfig(kernels=KernelChoice.NATIVE))
