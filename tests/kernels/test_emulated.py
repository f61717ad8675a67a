"""Instruction sets that this host lacks, against its portable kernels, which other tests hold to outside truth."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from splitfire.kernels.cpu import abi, build
from support.cluster import FULL

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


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
    assert results.keys() == {"bf16", "packed", "f16", "f32", "int4", "fp8", "embed", "attend", "latent", "sample"}
    for name, lines in results.items():
        np.testing.assert_allclose(np.concatenate(lines), np.concatenate(portable[name]), atol=tolerance, err_msg=name)
    for name, same in (("bf16", "bf16"), ("packed", "bf16"), ("int4", "int4"), ("fp8", "fp8")):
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


@pytest.mark.skipif(not FULL, reason="set SPLITFIRE_TEST_FULL=1")
@pytest.mark.skipif(abi.supported_instruction_sets()[0] != "avx2", reason="is for a processor with AVX2 alone")
def test_avx512_on_stand_ins_for_its_intrinsics(tmp_path, monkeypatch):
    library, flags = tmp_path / build.LIBRARY_NAME, [*build._AVX2, f"-I{Path(__file__).with_name('stand_in')}"]
    sets = {"avx512bf16": flags, "avx512": flags, "avx2": build._AVX2}
    monkeypatch.setitem(build._INSTRUCTION_SETS, "x86_64", sets)
    build.build(library, ["c++", "-D__builtin_cpu_supports(feature)=1"])
    for isa, tolerance in (("avx512", 2e-5), ("avx512bf16", 0.03)):
        results = exercise("c++", library, tmp_path / isa, isa)
        assert_matches_portable_and_is_batch_invariant(results, tmp_path, tolerance)
