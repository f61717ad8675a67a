"""What release e711fa4 derived, computed and stored, as record.py noted it. Only a corrected result may change it."""

import json
import shutil

import pytest

from splitfire.config import Device, KernelChoice, WorkerConfig
from splitfire.engine.engine import Engine
from splitfire.engine.fit import fit_shard
from splitfire.engine.policy import DECODE
from splitfire.engine.runner import Runner
from splitfire.kernels.cpu import abi
from splitfire.kv import keys
from splitfire.models.families import read_spec
from splitfire.rpc.auth import tenant_of
from support import pinned
from support.stack import FREE_PORTS, Stack, running

EXPECTED = json.loads((pinned.FOLDER / "expected.json").read_text())
SAME_ARITHMETIC = pinned.platform_arithmetic() == EXPECTED["platform"]
SMALL = ("--kv-cache-memory=16MiB", "--kv-store-memory=64MiB")


def assert_as_released(name, instruction_set, token_ids, logprobs):
    """To the bit, unless the platform itself rounds in another way."""
    released = EXPECTED["models"][name][instruction_set]
    assert token_ids == released["tokens"]
    if SAME_ARITHMETIC:
        assert pinned.shortest(logprobs) == released["logprobs"]
    else:
        assert logprobs == pytest.approx(released["logprobs"], abs=0.02)


def serve(folder, *flags, api_key=""):
    env = {"SPLITFIRE_CPU_ISA": "portable"} | ({"SPLITFIRE_API_KEY": api_key} if api_key else {})
    return running("serve", str(folder), *FREE_PORTS, *SMALL, *flags, env=env, kind=Stack)


@pytest.mark.parametrize("name", pinned.CHECKPOINTS)
def test_digests_keys_and_results_are_those_of_the_release(name, tmp_path):
    folder, released = pinned.pinned_model(name, tmp_path), EXPECTED["models"][name]
    available = [each for each in pinned.INSTRUCTION_SETS if each in abi.supported_instruction_sets()]
    assert "portable" in available
    for instruction_set in available:
        identity, result = pinned.observe(folder, instruction_set)
        assert identity == released["identity"]
        assert_as_released(name, instruction_set, result["tokens"], result["logprobs"])
        assert result["kv"] == released[instruction_set]["kv"] or not SAME_ARITHMETIC


def test_the_gpu_kernels_do_not_reuse_kv_from_the_release_whose_kernels_had_a_data_race(tmp_path):
    pytest.importorskip("triton")
    folder = pinned.pinned_model("qwen3", tmp_path)
    fit = fit_shard(WorkerConfig(str(folder), device=Device.CPU, kernels=KernelChoice.TRITON), 16)
    runner, released = Runner(fit, fit.load_weights(), 4), EXPECTED["models"]["qwen3"]["identity"]
    assert (runner.config_digest, runner.weights_digest) == (released["config_digest"], released["weights_digest"])
    assert runner.kv_dtype == "bfloat16"  # as on a CPU, so that release gave both the same root
    assert Engine(runner, DECODE, 1, None).cache_root.hex() != released["cache_root"]


@pytest.mark.full
@pytest.mark.parametrize("name", pinned.CHECKPOINTS)
def test_a_whole_stack_answers_as_the_release_did(name, tmp_path):
    with serve(pinned.pinned_model(name, tmp_path)) as stack:
        assert_as_released(name, "portable", *pinned.complete(stack)[:2])


@pytest.mark.skipif(not pinned.PUBLISHED.is_dir(), reason="the published configs are not beside this checkout")
def test_published_configs_keep_their_digests():
    # Release 0.1.0 took ModelOpt's checkpoints for 16-bit ones. They are now refused.
    refused = {path.parent.name for path in pinned.PUBLISHED.glob("*/hf_quant_config.json")}
    released = {name: digest for name, digest in EXPECTED["published"].items() if name not in refused}
    assert {name: read_spec(pinned.PUBLISHED / name).digest() for name in released} == released


def test_the_stored_files_are_named_by_the_keys_of_each_tenant_salt_and_kv_group():
    root, names = bytes.fromhex(EXPECTED["models"][pinned.STORED_MODEL]["identity"]["cache_root"]), set()
    for api_key, salt in pinned.STORED_CALLERS:
        namespace = keys.digest(tenant_of(api_key) if api_key else b"", salt.encode())
        chain = keys.full_block_keys(keys.chain_start(root, namespace), pinned.PROMPT)
        chain.append(keys.block_key(chain[-1], pinned.PROMPT[64:]))
        names |= {keys.group_key(key, group).hex() for key in chain for group in range(3)}
    assert names == {path.name for path in pinned.FOLDER.glob("disk_tier/*/??/*")}


@pytest.mark.parametrize("api_key", sorted({api_key for api_key, _ in pinned.STORED_CALLERS}))
def test_a_disk_tier_that_the_release_wrote_gives_cache_hits(api_key, tmp_path):
    tier = shutil.copytree(pinned.FOLDER / "disk_tier", tmp_path / "kv", copy_function=shutil.copyfile)  # fresh mtimes
    with serve(
        pinned.pinned_model(pinned.STORED_MODEL, tmp_path / "model"), f"--kv-dir={tier}", api_key=api_key
    ) as stack:
        for salt, stored_tokens in (("", 64), ("pepper", 64), ("never used", 0)):
            token_ids, logprobs, cached_tokens = pinned.complete(stack, api_key, salt)
            assert cached_tokens == stored_tokens
            assert_as_released(pinned.STORED_MODEL, "portable", token_ids, logprobs)
