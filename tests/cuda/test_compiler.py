"""What published models launch compiles for each generation of GPU, into the code that it should."""

import ast
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from splitfire.kernels.cuda import jit
from support.cluster import FULL
from support.gpu import SHARED_BYTES

INSTRUCTIONS = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
# By default, only sm_90 also compiles FP8 and dense weights.
MODELS = {
    arch: ["llama", "scout", "kimi", *["llama-fp8", "llama:dense"] * (FULL or arch == 90)] for arch in INSTRUCTIONS
}
pytestmark = pytest.mark.timeout(1200)
each_arch = pytest.mark.parametrize("arch", INSTRUCTIONS)


def compile_for(arch, *arguments):
    paths = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # the same code, sooner
    command = [sys.executable, "-P", "-m", "support.gpu_compiler", str(arch), *arguments]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]


@pytest.fixture(scope="module")
def compiled():
    with ThreadPoolExecutor(len(INSTRUCTIONS)) as pool:
        return dict(
            zip(INSTRUCTIONS, pool.map(lambda arch: compile_for(arch, *MODELS[arch]), INSTRUCTIONS), strict=True)
        )


def kernel_names():
    """The functions in jit/ that no other calls."""
    nodes = [node for path in Path(jit.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef)} - called


@each_arch
def test_every_kernel_compiles_before_serving_and_fits_shared_memory(compiled, arch):
    assert {each["kernel"] for each in compiled[arch]} == kernel_names()
    assert [each for each in compiled[arch] if each["shared_bytes"] > SHARED_BYTES[arch]] == []
    assert [each for each in compiled[arch] if each["compiled_while_serving"]] == []


@each_arch
def test_all_products_use_one_instruction_with_its_inputs_in_one_order(compiled, arch):
    """Or a row's bits would depend on the batch and on the weights' format."""
    products = [each for each in compiled[arch] if each["kernel"] == "product"]
    assert {each["constants"]["FORMAT"] for each in products} == (
        {0, 1, 2, 3} if "llama-fp8" in MODELS[arch] else {0, 1, 2}
    )
    assert {tuple(each["instructions"]) for each in products} == {(INSTRUCTIONS[arch],)}
    assert {width for each in products for width in each["k_widths"]} <= {"2"}


@each_arch
def test_prompts_and_lone_rows_attend_with_the_same_instruction(compiled, arch):
    kinds = {}
    for each in compiled[arch]:
        if each["kernel"].startswith("attend"):
            kinds.setdefault(tuple(each["constants"]["W"]), set()).add((*each["instructions"], *each["k_widths"]))
    assert [len(each) for each in kinds.values()] == [1, 1], kinds


@each_arch
def test_weights_and_keys_come_by_wide_asynchronous_loads_and_little_spills(compiled, arch):
    heavy = [each for each in compiled[arch] if each["instructions"]]
    assert [each for each in heavy if not each["wide_async_loads"]] == []
    assert [each for each in compiled[arch] if each["spilled_bytes"] > (512 if each in heavy else 0)] == []


@pytest.mark.skipif(not FULL, reason="set SPLITFIRE_TEST_FULL=1")
@pytest.mark.parametrize("arch", [89, 120])
def test_the_largest_tiles_fit_gpus_with_little_shared_memory(arch):
    largest = compile_for(arch, "--largest", "llama", "kimi")
    assert {each["kernel"] for each in largest} == {"attend_prompts", "attend_spans", "product"}
    assert [each for each in largest if each["shared_bytes"] > SHARED_BYTES[arch]] == []
