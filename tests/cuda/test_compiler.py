"""What published models launch compiles for each generation of GPU, into the code that it should."""

import ast
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

from splitfire.kernels.cuda import jit
from support.gpu import SHARED_BYTES
from support.gpu_bounds import DECODE_SHARE, PREFILL_TFLOPS, bounds, table_rows
from support.gpu_candidates import CACHES, FORMATS, UNTUNED
from support.gpu_encoders import ENCODERS
from support.tritons import USERS_TRITONS, compile_for

INSTRUCTIONS = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
MODELS = ["llama", "scout", "kimi", "qwen3.5", "llama-fp8", "scout-rounded-4", "gpt-oss", "gemma4"]
MODELS += ["llama:bfloat16", "llama:float16"]
QUANTISED_KV = ["llama@int8", "llama@fp8", "kimi@int8", "gemma4@int8"]
GROUPS = [names[first : first + 3] for names in (list(FORMATS), list(CACHES)) for first in range(0, len(names), 3)]
SHORT_OF_PREFILL_TARGET = {"float32"}  # as the docs say: each weight takes two products
DOCS = Path(__file__).parents[2] / "docs" / "gpu.md"
pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]
each_arch = pytest.mark.parametrize("arch", INSTRUCTIONS)


@pytest.fixture(scope="module")
def compiled():
    def compile_all(arch):
        return compile_for(arch, *MODELS, *QUANTISED_KV, *ENCODERS, "lora")

    with ThreadPoolExecutor(len(INSTRUCTIONS)) as pool:
        return dict(zip(INSTRUCTIONS, pool.map(compile_all, INSTRUCTIONS), strict=True))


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
def test_all_matmuls_use_one_instruction_with_its_inputs_in_one_order(compiled, arch):
    """Or a row's bits would depend on the batch and on the weights' format."""
    matmuls = [each for each in compiled[arch] if each["kernel"] == "matmul"]
    assert {each["constants"]["FORMAT"] for each in matmuls} == {0, 1, 2, 3, 5, 6, 8}
    assert {tuple(each["instructions"]) for each in matmuls} == {(INSTRUCTIONS[arch],)}
    assert {width for each in matmuls for width in each["k_widths"]} <= {"2"}


@each_arch
def test_prefill_and_decode_attend_with_the_same_instruction(compiled, arch):
    kinds = {}
    for each in compiled[arch]:
        if each["kernel"].startswith("attend"):
            kinds.setdefault(tuple(each["constants"]["W"]), set()).add((*each["instructions"], *each["k_widths"]))
    assert [len(each) for each in kinds.values()] == [1] * 11, kinds  # six shapes in bf16, and five in 8 bits


@each_arch
def test_weights_and_keys_come_by_wide_asynchronous_loads_and_little_spills(compiled, arch):
    heavy = [each for each in compiled[arch] if each["instructions"]]
    assert [each for each in heavy if not each["wide_async_loads"]] == []
    # Attention with wide heads sets its second sum aside while it goes through a span.
    most = {each["file"]: 1280 if each["kernel"] == "attend_prefill" else 768 for each in heavy}
    assert [each for each in compiled[arch] if each["spilled_bytes"] > most.get(each["file"], 0)] == []


def assert_no_race(kernels):
    matmuls = [each for each in kernels if each["kernel"] == "matmul"]
    assert [each for each in matmuls if not each["wgmmas_in_loops"]] == [], "the scan would prove nothing"
    racing = [each for each in kernels if each["register_races"] or each["shared_memory_races"]]
    assert [(each["file"], *each["register_races"][:1], *each["shared_memory_races"][:1]) for each in racing] == []


def test_nothing_races_with_a_wgmma(compiled):
    assert any(each["kernel"] == "matmul" for each in compiled[90])
    assert_no_race(compiled[90])


def sound_candidates(version, names):
    kernels = compile_for(90, "--candidates", *names, triton=version)
    assert {(each["triton"], each["name"]) for each in kernels} == {(version, name) for name in names}
    assert_no_race(kernels)
    assert [each for each in kernels if each["shared_bytes"] > SHARED_BYTES[90]] == []
    assert [each for each in kernels if not each["turn_flops"]] == [], "no inner loop was found"
    assert [(each["name"], each["tiling"], each["loop_spills"]) for each in kernels if each["loop_spills"]] == []
    return kernels


@pytest.mark.parametrize("names", GROUPS, ids=[each[0] for each in GROUPS])
@pytest.mark.parametrize("version", USERS_TRITONS)
def test_every_candidate_is_free_of_races_and_spills_and_the_defaults_bounds_allow_the_targets(version, names):
    kernels = sound_candidates(version, names)
    assert [each for each in kernels if not each["wide_async_loads"]] == []
    found = bounds(kernels)
    assert {(each.name, each.is_decode) for each in found} == set(product(names, (False, True)))
    assert [each for each in found if each.is_decode and each.bandwidth_share < DECODE_SHARE] == []
    slow = {each.name for each in found if not each.is_decode and each.tflops < PREFILL_TFLOPS}
    assert slow == SHORT_OF_PREFILL_TARGET & set(names)
    if version == USERS_TRITONS[-1]:
        assert set(table_rows(found)) - set(DOCS.read_text().splitlines()) == set()


@pytest.mark.parametrize("name", UNTUNED)
@pytest.mark.parametrize("version", USERS_TRITONS)
def test_the_other_kernels_that_multiply_are_free_of_races_and_spills(version, name):
    assert {each["kernel"] for each in sound_candidates(version, [name])} == set(UNTUNED[name][1])


def test_every_candidate_fits_a_gpu_with_little_shared_memory():
    kernels = compile_for(89, "--candidates", *FORMATS, *CACHES, *UNTUNED, triton=USERS_TRITONS[-1])
    assert {each["name"] for each in kernels} == {*FORMATS, *CACHES, *UNTUNED}
    assert [(each["name"], each["tiling"]) for each in kernels if each["shared_bytes"] > SHARED_BYTES[89]] == []


@pytest.mark.parametrize("arch", [89, 120])
def test_the_largest_tiles_fit_gpus_with_little_shared_memory(arch):
    largest = compile_for(arch, "--largest", "llama", "kimi", "gemma4", *QUANTISED_KV)
    assert {each["kernel"] for each in largest} == {"attend_prefill", "attend_spans", "matmul"}
    assert [each for each in largest if each["shared_bytes"] > SHARED_BYTES[arch]] == []
