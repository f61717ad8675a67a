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

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # that one program may have
INSTRUCTIONS = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
MODELS = ["llama", "scout", "kimi", "llama-fp8", "llama:dense"]
pytestmark = [pytest.mark.timeout(1200), pytest.mark.parametrize("arch", SHARED_BYTES)]


@pytest.fixture(scope="module")
def compiled():
    paths = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def compile_for(arch):
        command = [sys.executable, "-P", "-m", "support.gpu_compiler", str(arch), *MODELS]
        return [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]

    with ThreadPoolExecutor(len(SHARED_BYTES)) as pool:
        return dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))


def kernel_names():
    """The functions in jit/ that no other calls."""
    nodes = [node for path in Path(jit.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    return {node.name for node in nodes if isinstance(node, ast.FunctionDef)} - called


def test_every_kernel_compiles_before_serving_and_fits_shared_memory(compiled, arch):
    assert {each["kernel"] for each in compiled[arch]} == kernel_names()
    assert [each for each in compiled[arch] if each["shared_bytes"] > SHARED_BYTES[arch]] == []
    assert [each for each in compiled[arch] if each["compiled_while_serving"]] == []


def test_all_products_use_one_instruction_with_its_inputs_in_one_order(compiled, arch):
    """Or a row's bits would depend on the batch and on the weights' format."""
    products = [each for each in compiled[arch] if each["kernel"] == "product"]
    assert {each["constants"]["FORMAT"] for each in products} == {0, 1, 2, 3}
    assert {tuple(each["instructions"]) for each in products} == {(INSTRUCTIONS[arch],)}
    assert {width for each in products for width in each["k_widths"]} <= {"2"}


def test_prompts_and_lone_rows_attend_with_the_same_instruction(compiled, arch):
    kinds = {}
    for each in compiled[arch]:
        if each["kernel"].startswith("attend"):
            kinds.setdefault(tuple(each["constants"]["W"]), set()).add((*each["instructions"], *each["k_widths"]))
    assert [len(each) for each in kinds.values()] == [1, 1], kinds


def test_weights_and_keys_come_by_wide_asynchronous_loads_and_little_spills(compiled, arch):
    heavy = [each for each in compiled[arch] if each["instructions"]]
    assert [each for each in heavy if not each["wide_async_loads"]] == []
    assert [each for each in compiled[arch] if each["spilled_bytes"] > (512 if each in heavy else 0)] == []
