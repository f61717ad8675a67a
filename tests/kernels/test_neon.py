"""NEON under an emulator, against this host's portable kernels, which the other tests check against outside truth."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from splitfire.kernels.cpu import abi, build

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


@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)), reason=f"needs {CROSS_COMPILER} and {EMULATOR}"
)
def test_neon_matches_the_portable_kernels_and_is_batch_invariant(tmp_path):
    library = tmp_path / build.LIBRARY_NAME
    build.build(library, [CROSS_COMPILER])
    neon = exercise(CROSS_COMPILER, library, tmp_path / "arm", "neon", EMULATOR, "-L", "/usr/aarch64-linux-gnu")
    portable = exercise("c++", abi.LIBRARY_PATH, tmp_path / "host", "portable")

    assert neon.keys() == {"bf16", "packed", "f16", "f32", "int4", "fp8", "embed", "attend", "latent", "sample"}
    for name, lines in neon.items():
        np.testing.assert_allclose(np.concatenate(lines), np.concatenate(portable[name]), atol=2e-5, err_msg=name)
    for name, same in (("bf16", "bf16"), ("packed", "bf16"), ("int4", "int4"), ("fp8", "fp8")):
        for fewer_rows in neon[name]:
            np.testing.assert_array_equal(fewer_rows, neon[same][-1][: len(fewer_rows)])
