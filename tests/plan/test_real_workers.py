"""The plan against what workers then hold: by their own account, and by the operating system's."""

import ctypes
import json
import re
import sys

import psutil
import pytest

from splitfire.config import MIB
from splitfire.kernels.choice import instruction_set
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.planning import placement
from splitfire.planning.memory import RUNTIME_BYTES
from support.cli import invoke
from support.models import servable_model
from support.stack import fetch, serve

CONTEXT = 544  # more than one step
LIMITS = ("--max-model-len", CONTEXT, "--max-num-seqs", 4)
PARTS = ("weight_bytes", "workspace_bytes", "kv_bytes")
PR_SET_THP_DISABLE = 41
# Otherwise a start that fills the weight cache keeps the buffers that it has freed. Later starts never make them.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(MIB), "MALLOC_TRIM_THRESHOLD_": str(MIB)}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's account of resident memory")


@pytest.fixture(autouse=True)
def _small_pages():
    """Huge pages round each buffer up to 2 MiB, which would drown the figures of so small a model."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    yield
    prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


@pytest.fixture(autouse=True)
def _plan_for_these_kernels(monkeypatch):
    """The workers here are on a CPU, whose kernels have other scratch memory and padding than a GPU's."""
    storage = NativeKernels(instruction_set(), threads=1, packed=True).storage
    monkeypatch.setattr(placement, "Storage", lambda *_, **__: storage)


def planned(folder, tp, pp, spare_bytes=0, limits=LIMITS):
    """On GPUs that have just the room for one context, and this much to spare."""

    def on(size_bytes):
        gpus = f"{tp * pp}x{size_bytes}B"
        outcome = invoke("plan", folder, "--gpus", gpus, "--gpu-memory-utilization", 1, *limits, "--json")
        return next(each for each in json.loads(outcome.stdout)["shapes"] if (each["tp"], each["pp"]) == (tp, pp))

    return on(on(1)["needed_bytes_per_gpu"] + RUNTIME_BYTES + spare_bytes)


def resident_bytes(pid):
    """Without the KV store's memory, which a worker maps, and without libraries, which the system pages as it likes."""
    areas = psutil.Process(pid).memory_maps()
    shared = sum(area.pss for area in areas if "splitfire-collectives" in area.path)  # in equal parts
    return shared + sum(area.rss for area in areas if re.search(r"^\[|\.blobs$", area.path))


def held(folder, plan):
    """Each rank's status and resident bytes, once a request has filled the context."""
    pool_bytes = max(plan["kv_bytes_total"] + plan["state_bytes_total"], MIB)
    with serve(*plan["flags"], f"--kv-cache-memory={pool_bytes}", model=folder, env=RETURN_FREED_MEMORY) as stack:
        body = {"model": stack.model, "prompt": [5] * (CONTEXT - 2), "max_tokens": 2, "ignore_eos": True}
        status, completion = fetch(f"{stack.url}/v1/completions", body)
        assert status == 200, completion
        ranks = stack.service("decode")["ranks"]
        return ranks, [resident_bytes(rank["pid"]) for rank in ranks]


def total_bytes(rank):
    return sum(rank[part] for part in PARTS) + rank.get("state_bytes", 0)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2)])
@pytest.mark.full
def test_the_plan_is_within_3_percent_of_real_workers(model_folder, tmp_path, tp, pp):
    plan = planned(model_folder, tp, pp)
    held(model_folder, plan)  # fills the weight cache, which leaves small freed blocks that no setting returns
    ranks, resident = held(model_folder, plan)
    for wanted, rank in zip(plan["ranks"], ranks, strict=True):
        assert wanted["weight_bytes"] == pytest.approx(rank["weight_bytes"], rel=0.001)
        assert total_bytes(wanted) == pytest.approx(total_bytes(rank), rel=0.03)
    assert plan["kv_bytes_total"] == pytest.approx(sum(rank["kv_bytes"] for rank in ranks), rel=0.03)

    tiny = servable_model("llama", tmp_path)
    tiny_plan = planned(tiny, tp, pp)
    _, tiny_resident = held(tiny, tiny_plan)
    beyond_tiny = sum(map(total_bytes, plan["ranks"])) - sum(map(total_bytes, tiny_plan["ranks"]))
    assert sum(resident) - sum(tiny_resident) == pytest.approx(beyond_tiny, rel=0.03)


@pytest.mark.parametrize(
    ("name", "tp", "pp"), [("gemma3", 1, 1), ("gemma4-moe", 2, 1), ("gemma4-e", 1, 1), ("gemma4-e", 2, 2)]
)
@pytest.mark.full
def test_windows_and_two_shapes_of_kv_are_planned_within_3_percent(tmp_path, name, tp, pp):
    """By the workers' own account, and by their resident memory beyond that of a tiny model's."""
    wide = {"hidden_size": 1024, "intermediate_size": 4096, "sliding_window": 128}
    folder, tiny = servable_model(name, tmp_path / "wide", wide), servable_model("llama", tmp_path / "tiny")
    plan, tiny_plan = planned(folder, tp, pp), planned(tiny, tp, pp)
    (ranks, resident), (_, tiny_resident) = held(folder, plan), held(tiny, tiny_plan)
    for wanted, rank in zip(plan["ranks"], ranks, strict=True):
        assert total_bytes(wanted) == pytest.approx(total_bytes(rank), rel=0.03)
    beyond_tiny = sum(map(total_bytes, plan["ranks"])) - sum(map(total_bytes, tiny_plan["ranks"]))
    assert sum(resident) - sum(tiny_resident) == pytest.approx(beyond_tiny, rel=0.03)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.full
def test_recurrent_state_is_planned_within_3_percent(tmp_path, tp):
    folder, limits = servable_model("qwen3.5", tmp_path), ("--max-model-len", CONTEXT, "--max-num-seqs", 128)
    plan = planned(folder, tp, 1, 100 * MIB, limits)
    assert plan["state_bytes_total"] > 40 * MIB
    ranks, _ = held(folder, plan)
    assert sum(map(total_bytes, plan["ranks"])) == pytest.approx(sum(map(total_bytes, ranks)), rel=0.03)
