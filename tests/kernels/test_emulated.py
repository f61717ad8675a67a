"""Instruction sets that this host lacks, against its portable kernels, which other tests hold to outside truth."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from splitfire.kernels.cpu import abi, build
from support.native import STAND_INS, needs_avx2
from support.one_answer import check_one_answer
from support.stack import hooked

INTEGERS = {"rotated8", "rotated4", "wide4", "k5", "k6"}
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]  # each library takes minutes to build on a busy machine


def exercise(compiler, library, program, isa, *launcher):
    source = Path(__file__).with_name("exercise.cpp")
    flags = ["-std=c++17", "-ffp-contract=off", f"-I{build.SOURCES}"]
    subprocess.run([compiler, *flags, source, library, "-o", program], check=True)
    lines = subprocess.run([*launcher, program, isa], check=True, capture_output=True, text=True).stdout.splitlines()
    results = {}
    for name, *values in map(str.split, lines):
        results.setdefault(name, []).append(np.array(values, np.float32))
    return results


def assert_matches_portable_and_is_batch_invariant(results, folder, tolerance=2e-5):
    portable = exercise("c++", abi.LIBRARY_PATH, folder / "host", "portable")
    assert results.keys() == {
        "bf16", "packed", "f16", "f32", "int4", "fp8", "embed", "attend", "latent", "8-bit", "sample",
        "mxfp4", "gelu", *INTEGERS,
    }  # fmt: skip
    for name, lines in results.items():
        np.testing.assert_allclose(np.concatenate(lines), np.concatenate(portable[name]), atol=tolerance, err_msg=name)
    for name, same in (
        ("bf16", "bf16"),
        ("packed", "bf16"),
        ("int4", "int4"),
        ("fp8", "fp8"),
        ("mxfp4", "mxfp4"),
        ("gelu", "gelu"),
        *zip(INTEGERS, INTEGERS, strict=True),
    ):
        for fewer_rows in results[name]:
            np.testing.assert_array_equal(fewer_rows, results[same][-1][: len(fewer_rows)])


@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)), reason=f"needs {CROSS_COMPILER} and {EMULATOR}"
)
def test_neon_under_an_emulator(tmp_path):
    library = tmp_path / build.LIBRARY_NAME
    build.build(library, [CROSS_COMPILER])
    neon = exercise(CROSS_COMPILER, library, tmp_path / "arm", "neon", EMULATOR, "-L", "/usr/aarch64-linux-gnu")
    assert_matches_portable_and_is_batch_invariant(neon, tmp_path)


@pytest.fixture(scope="module")
def stand_in_library(tmp_path_factory):
    """The library with stand-ins for AVX-512 and AMX, which runs on AVX2."""
    library, flags = tmp_path_factory.mktemp("stand_in") / build.LIBRARY_NAME, [*build._AVX2, f"-I{STAND_INS}"]
    sets = {"amx": flags, "avx512bf16": flags, "avx512": flags, "avx2": build._AVX2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(build._INSTRUCTION_SETS, "x86_64", sets)
        patch.setitem(build._DOT_PRODUCTS, "x86_64", {"amx": flags, "avx512vnni": flags, "avx2": build._AVX2})
        build.build(library, ["c++", "-D__builtin_cpu_supports(feature)=1", "-include", str(STAND_INS / "tiles.h")])
    return library


def on(library):
    return hooked() | {"TEST_NATIVE_LIBRARY": str(library)}


def python_on(library, code, **variables):
    """Returns what the code prints in a new process that has this library in place of the installed one."""
    environment = os.environ | on(library) | variables
    command = [sys.executable, "-P", "-c", code]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False).stdout


@needs_avx2
@pytest.mark.parametrize(("isa", "tolerance"), [("avx512", 2e-5), ("avx512bf16", 0.03), ("amx", 0.03)])
def test_avx512_and_amx_on_stand_ins(stand_in_library, tmp_path, isa, tolerance):
    results = exercise("c++", stand_in_library, tmp_path / isa, isa)
    assert_matches_portable_and_is_batch_invariant(results, tmp_path, tolerance)
    if isa in abi.supported_instruction_sets():
        for name, lines in exercise("c++", abi.LIBRARY_PATH, tmp_path / "real", isa).items():
            np.testing.assert_array_equal(np.concatenate(results[name]), np.concatenate(lines), err_msg=name)


@needs_avx2
def test_the_kernels_own_tests_pass_on_the_stand_in_for_amx(stand_in_library):
    names = ("matmul", "attention", "quantised_kv", "experts", "integers", "quantised", "activations")
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in names]
    arguments = [*files, "-q", "-k", "amx] or amx-", "-p", "no:cacheprovider"]
    output = python_on(stand_in_library, f"import pytest; print(repr(pytest.main({arguments})))")
    assert "ExitCode.OK" in output, output


@needs_avx2
@pytest.mark.parametrize("flags", ["", "--quantization=int8 --kv-cache-dtype=int8"])
def test_a_stack_on_the_stand_in_for_amx_gives_one_answer(stand_in_library, tmp_path, flags):
    assert check_one_answer(tmp_path, "llama-biased", flags.split(), env=on(stand_in_library)) == "native-amx"


@needs_avx2
def test_tiles_that_add_in_another_order_are_not_used(stand_in_library):
    best = "from splitfire.kernels.cpu import abi; print(abi.supported_instruction_sets()[0])"
    assert python_on(stand_in_library, best) == "amx\n"
    assert python_on(stand_in_library, best, STAND_IN_OTHER_ORDER="1") == "avx512bf16\n"


@needs_avx2
def test_tiles_that_multiply_bytes_wrongly_are_not_used(stand_in_library):
    best = "from splitfire.kernels.cpu.integers import supported_dots; print(supported_dots()[0])"
    assert python_on(stand_in_library, best) == "amx\n"
    assert python_on(stand_in_library, best, STAND_IN_WRONG_SIGN="1") == "avx512vnni\n"
