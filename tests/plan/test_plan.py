import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from splitfire.config import GIB, ParallelLayout, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.kernels.formats import Storage
from splitfire.loading.source import resolve_model
from splitfire.planning.draft import size_draft
from support.cli import invoke
from support.published import KIMI, KIMI_TOWER, QWEN3_5, SCOUT, SCOUT_TOWER, write_config
from support.stack import MODEL

DOCS = Path(__file__).parents[2] / "docs" / "plan.md"


@pytest.fixture(scope="module")
def scout(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("scout"), SCOUT)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("kimi"), KIMI)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("qwen"), QWEN3_5)


def plan(model, gpus, *flags):
    outcome = invoke("plan", model, "--gpus", gpus, "--json", *flags)
    assert outcome.status == 0, outcome.stderr
    return json.loads(outcome.stdout)


def shape_of(figures):
    return ParallelLayout(figures["tp"], figures["pp"], figures["expert_parallel"])


def test_scout_fits_two_h200_with_more_kv_than_infire(scout):
    best = plan(scout, "2xH200")
    assert (best["fits"], best["both_roles"], shape_of(best)) == (True, False, ParallelLayout(2))
    assert round(best["checkpoint_bytes"] / 1e9, 1) == 215.5
    assert best["kv_bytes_total"] > 56 * GIB
    assert best["kv_tokens"] >= best["max_model_len"] > 1_200_000
    layer_token_bytes = 8 * 128 * 2 * 2
    assert best["kv_bytes_total"] == pytest.approx((12 * best["kv_tokens"] + 36 * 8192) * layer_token_bytes, rel=1e-4)
    assert best["kv_bytes_total"] == pytest.approx(48 * best["short_kv_tokens"] * layer_token_bytes, rel=1e-4)
    dense = plan(scout, "2xH200", "--weights", "dense")
    assert 2 * dense["weight_bytes_per_gpu"] == pytest.approx(215.5e9, rel=1e-3)


def test_the_models_that_it_is_named_for_have_more_kv_than_with_infire(kimi, scout):
    best = plan(kimi, "8xH100")
    assert best["kv_bytes_total"] > 30 * GIB and best["kv_tokens"] >= 226_368 and best["step_tokens"] >= 1024
    assert plan(scout, "2xH200")["kv_bytes_total"] > 56 * GIB


@pytest.mark.parametrize(
    ("name", "text", "tower", "gpus"), [("Scout", SCOUT, SCOUT_TOWER, "4xH100"), ("Kimi", KIMI, KIMI_TOWER, "8xH100")]
)
def test_they_fit_h100s_with_their_towers_which_can_be_left_out(name, text, tower, gpus, tmp_path):
    alone = plan(write_config(tmp_path, text), gpus)
    whole, left_out = (
        plan(write_config(tmp_path, text | tower), gpus, *each) for each in ([], ["--language-model-only"])
    )
    assert whole["fits"] and whole["max_model_len"] >= 131_072
    assert (left_out["tower_bytes"], left_out["ranks"]) == (0, alone["ranks"])
    figures = f"{whole['tower_bytes'] / GIB:.1f} GiB | {whole['kv_tokens']:,} | {left_out['kv_tokens']:,}"
    assert f"| {name} | {gpus} | {figures} |" in DOCS.read_text()


def test_kimi_fits_eight_h100_with_its_latent_on_every_tp_rank(kimi):
    best = plan(kimi, "8xH100")
    assert (best["fits"], best["both_roles"]) == (True, False)
    assert best["checkpoint_bytes"] / GIB == pytest.approx(554.3, rel=2e-3)  # which includes a small vision tower
    fitting = [each for each in best["shapes"] if each["fits"]]
    assert {each["tp"] for each in fitting} >= {2, 4, 8}
    for each in fitting:
        assert each["kv_bytes_total"] == each["kv_tokens"] * 70_272 * each["tp"]
        for rank in each["ranks"]:
            assert rank["weight_bytes"] + rank["workspace_bytes"] + rank["kv_bytes"] <= best["budget_bytes_per_gpu"]


@pytest.mark.parametrize(
    "model", [MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_weight_totals_are_the_size_of_the_real_file(model):
    file_bytes = sum(path.stat().st_size for path in resolve_model(model).glob("*.safetensors"))
    figures = plan(model, "1xL4", "--weights", "dense")
    assert figures["checkpoint_bytes"] == pytest.approx(file_bytes, rel=2e-4)
    assert figures["weight_bytes_per_gpu"] == pytest.approx(file_bytes, rel=2e-3)


def test_recurrent_state_is_counted_and_bounded_in_every_layout(qwen, scout):
    state_bytes = 48 * 4 * (48 * 128 * 128 + 3 * (2 * 16 + 48) * 128)  # the matrices, and the convolution's last inputs
    best = plan(qwen, "2xH100", "--max-num-seqs", 16)
    for each in best["shapes"]:
        assert (each["state_sequences"], each["state_bytes_total"]) == (48, 48 * state_bytes)
        assert each["kv_bytes_total"] == each["kv_tokens"] * 16 * 4 * 256 * 2 * 2
        for rank in each["ranks"]:
            assert sum(size for part, size in rank.items() if part != "layers") <= best["budget_bytes_per_gpu"]
    many = plan(qwen, "1xH100")
    assert 0.95 * many["kv_bytes_total"] < many["state_bytes_total"] <= many["kv_bytes_total"]
    assert f"for {many['state_sequences']} sequences" in invoke("plan", qwen, "--gpus", "1xH100").stdout
    assert plan(scout, "2xH200")["state_sequences"] is None


def test_an_8_bit_cache_is_counted_with_its_scales_and_leaves_the_state_alone(kimi, qwen):
    latent = plan(kimi, "8xH100", "--kv-cache-dtype", "FP8_E4M3")
    assert latent["kv_bytes_total"] == latent["kv_tokens"] * 61 * (576 + 8) * latent["tp"]
    assert "--kv-cache-dtype fp8" in shlex.join(latent["flags"])
    usual, small = (plan(qwen, "1xH100", "--max-num-seqs", 4, "--kv-cache-dtype", each) for each in ("auto", "INT8"))
    assert small["kv_bytes_total"] == small["kv_tokens"] * 16 * 4 * (2 * 256 + 8)
    assert small["kv_tokens"] > 1.95 * usual["kv_tokens"]
    assert small["state_bytes_total"] == usual["state_bytes_total"]


def test_a_draft_model_with_recurrent_state_is_refused_by_name(qwen):
    with pytest.raises(ConfigError, match=rf"{qwen} \(qwen3_5_text\) has recurrent layers"):
        size_draft(WorkerConfig(speculate=str(qwen)), 1024, Storage())


def test_a_model_that_does_not_fit_says_so_with_the_numbers(scout):
    figures = plan(scout, "1xH100")
    assert (figures["fits"], figures["flags"], figures["kv_tokens"]) == (False, None, 0)
    text = invoke("plan", scout, "--gpus", "1xH100").stdout
    assert re.search(r"leaves 73\.6GiB(?s:.*)does not fit.* needs 151\.\dGiB on one GPU, which is 7\d\S*GiB too", text)
    assert not plan(scout, "2xH200", "--max-model-len", 5_000_000)["fits"]
    assert not plan(scout, "2xH200", "--gpu-memory-utilization", 0.5)["fits"]


def test_a_shorter_context_makes_room_for_both_roles(scout):
    assert not plan(scout, "8xH100")["both_roles"]
    best = plan(scout, "8xH100", "--max-model-len", 131_072)
    assert (best["both_roles"], shape_of(best), best["max_model_len"]) == (True, ParallelLayout(4), 131_072)


def test_serve_takes_the_flags_of_every_shape(scout):
    shapes = plan(scout, "4xB200", "--weights", "dense", "--max-num-seqs", 7)["shapes"]
    assert sum(each["fits"] for each in shapes) == 8
    for each in filter(lambda each: each["fits"], shapes):
        with mock.patch("splitfire.cli.serve.launch") as launch:
            assert invoke("serve", scout, *each["flags"]).status == 0
        roles, workers = zip(*launch.call_args.args[0].workers, strict=True)
        assert (len(roles), "prefill" in roles) == (each["workers"], each["both_roles"])
        settings = {(worker.layout, worker.max_model_len, worker.weights, worker.max_num_seqs) for worker in workers}
        assert settings == {(shape_of(each), each["max_model_len"], "dense", 7)}


def test_gpus_and_models_can_be_named_in_several_ways(model_folder):
    assert plan(model_folder / "config.json", "2 x h100 nvl") == plan(model_folder, "2X93GiB") == plan(MODEL, "2x93gi")
    assert plan(model_folder, "H200")["gpus"] == 1


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--gpus", "8"], 2, "4x48GiB"),
        (["--gpus", "2xH900"], 2, "H100, H100-NVL, H200"),
        (["--gpus", "2x0GiB"], 2, "4x48GiB"),
        (["--gpus", "0xH100"], 2, "from 1 to 64"),
        (["--gpus", "1xL4", "--gpu-memory-utilization", "nan"], 2, "at most 1"),
        (["--gpus", "1xL4", "--max-model-len", "8193"], 1, "limit of 8192"),
        (["--gpus", "1xL4", "--kv-cache-dtype", "fp8_e5m2"], 2, "'fp8_e5m2' is not supported"),
        ([], 2, "--gpus"),
    ],
)
def test_bad_flags_are_named(model_folder, arguments, status, cause):
    assert cause in invoke("plan", model_folder, *arguments).error(status)


def test_a_missing_config_is_named(tmp_path):
    assert f"{tmp_path}/config.json is missing" in invoke("plan", tmp_path, "--gpus", "1xL4").error()
    assert "does not exist" in invoke("plan", "absent/config.json", "--gpus", "1xL4").error()


def test_it_imports_neither_arrays_nor_a_back_end(qwen):
    command = [sys.executable, "-P", "-X", "importtime", "-m", "splitfire", "plan", str(qwen), "--gpus", "2xH200"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "splitfire.planning.memory" in imports
    assert not re.findall(r" (?:torch|numpy|splitfire\.(?:worker|distributed|kernels\.\w+\.backend))\b", imports)


@pytest.mark.full
def test_the_docs_show_what_it_prints(scout, kimi, qwen):
    docs = DOCS.read_text()
    examples = re.findall(r"\$ splitfire plan (\S+) (.*)\n((?s:.*?))```", docs)
    assert len(examples) == 3
    for (name, flags, printed), folder in zip(examples, (scout, qwen, kimi), strict=True):
        assert invoke("plan", folder, *shlex.split(flags)).stdout.replace(str(folder), name) == printed
    rows = re.findall(r"^\| (Scout|Kimi) \| `--gpus (.*)` \| .* \| ([\d.]+) GiB \| ([\d,]+) \|", docs, re.MULTILINE)
    assert len(rows) == 3
    for model, flags, kv_gib, tokens in rows:
        best = plan(scout if model == "Scout" else kimi, *shlex.split(flags))
        decimals = len(kv_gib.partition(".")[2])
        assert (kv_gib, tokens) == (f"{best['kv_bytes_total'] / GIB:.{decimals}f}", f"{best['kv_tokens']:,}")
