"""The AMX tiles, their stand-in, and the fall-back to AVX-512. test_emulated.py runs the kernels on the stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from splitfire.kernels.choice import ISA_VARIABLE
from splitfire.kernels.cpu import abi, build
from support.native import STAND_INS, needs_avx2

needs_amx = pytest.mark.skipif("amx" not in abi.supported_instruction_sets(), reason="needs a CPU with AMX")
RECORDS = 800


def hard_tiles():
    """Returns records whose sums are rounded, cancel, pass through the subnormals, overflow, or meet any bits."""
    bits, records = np.random.PCG64(0), []  # unlike a Generator's, this stream is the same in every numpy

    def floats(count, exponents, dropped_bits):
        raw = bits.random_raw(count)
        values = raw & 0x807FFFFF | (exponents.start + (raw >> 32) % len(exponents)) << 23
        return (values >> dropped_bits).astype(np.uint16 if dropped_bits else np.uint32).tobytes()

    for sums, inputs, weights in [
        (range(120, 136), range(120, 136), range(120, 136)),
        (range(127, 128), range(127, 128), range(127, 128)),
        (range(4), range(60, 66), range(60, 66)),
        (range(3), range(3), range(120, 135)),
        (range(250, 256), range(186, 191), range(186, 191)),
        (range(256), range(256), range(256)),
    ]:
        records += [floats(256, sums, 0) + floats(512, inputs, 16) + floats(512, weights, 16) for _ in range(RECORDS)]
    return b"".join(records)


def multiplied(folder, *flags):
    """Returns the bits of the sums of `hard_tiles`. Every NaN is made the same, since nothing reads its payload."""
    source, program = Path(__file__).with_name("multiply_tiles.cpp"), folder / "multiply_tiles"
    subprocess.run(["c++", "-std=c++17", "-O2", f"-I{build.SOURCES}", *flags, source, "-o", program], check=True)
    sums = np.frombuffer(subprocess.run([program], input=hard_tiles(), capture_output=True, check=True).stdout, "f4")
    return np.where(np.isnan(sums), 0x7FC00000, sums.view(np.uint32))


@pytest.fixture(scope="module")
def stand_in_sums(tmp_path_factory):
    return multiplied(tmp_path_factory.mktemp("stand_in"), "-include", STAND_INS / "tiles.h")


@needs_amx
def test_the_stand_in_equals_the_hardware_bit_for_bit(stand_in_sums, tmp_path):
    assert stand_in_sums.size == 6 * RECORDS * 256
    np.testing.assert_array_equal(stand_in_sums, multiplied(tmp_path))


@needs_avx2
def test_the_stand_in_gives_what_a_sapphire_rapids_gave(stand_in_sums):
    assert xxh3_64_hexdigest(stand_in_sums) == "34a1ce7aa1b44b98"


def default_kernels(prelude=""):
    """Returns the name of the back end that a new process opens."""
    script = f"""{prelude}
from splitfire.config import WorkerConfig
from splitfire.kernels.choice import open_kernels
print(open_kernels(WorkerConfig(threads=1)).name)"""
    environment = {name: value for name, value in os.environ.items() if name != ISA_VARIABLE}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()


@pytest.mark.skipif(
    not Path("/proc/cpuinfo").exists() or "amx_bf16" not in Path("/proc/cpuinfo").read_text(),
    reason="needs a CPU with AMX",
)
def test_amx_is_the_default_unless_linux_refuses_the_tiles():
    too_small_a_signal_stack = """
import ctypes
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0"""
    assert default_kernels() == "native-amx"
    assert default_kernels(too_small_a_signal_stack) == "native-avx512bf16"


@needs_avx2
@pytest.mark.full
@pytest.mark.timeout(1200)
def test_a_compiler_without_amx_builds_the_other_instruction_sets(tmp_path):
    library = tmp_path / build.LIBRARY_NAME
    build.build(library, ["c++", "-Wa,-march=+noamx_tile"])
    built = [name for name in abi.INSTRUCTION_SETS if abi.library(library).sf_supports(name.encode())]
    assert built == [name for name in abi.supported_instruction_sets() if name != "amx"]
