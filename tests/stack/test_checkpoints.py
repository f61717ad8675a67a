"""Other families, the reference kernels and damaged files, through the whole stack. The models are tiny."""

import pytest

from support.cluster import FULL
from support.completions import generate
from support.models import NAMES, servable_model
from support.oracle import TINY_REQUESTS, Oracle
from support.stack import FREE_PORTS, run, running, serve

SAMPLE = ["llama4-fp8"]
FAMILIES = NAMES if FULL else SAMPLE
REQUESTS = TINY_REQUESTS[::4]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("name", "kernels"), [*((name, "native") for name in FAMILIES), ("llama3", "reference")])
def test_a_family_agrees_with_transformers(name, kernels, tmp_path):
    with serve(f"--kernels={kernels}", model=servable_model(name, tmp_path)) as stack:
        completions = generate(stack, TINY_REQUESTS)
        again = generate(stack, REQUESTS, at_once=1)
        decode = stack.service("decode")
    prompt_tokens = sum(len(request.token_ids) for request in REQUESTS)
    assert decode["kernels"].startswith(kernels) and decode["kv_tokens_received"] >= prompt_tokens
    assert all(completion.cached_tokens for completion in again)
    assert kernels == "reference" or again == completions[::4]
    ours, theirs = Oracle(tmp_path).distances(TINY_REQUESTS, completions)
    assert ours <= theirs


@pytest.mark.full
def test_a_damaged_cache_entry_is_rebuilt(tmp_path):
    folder = servable_model("llama", tmp_path / "model")

    def start_and_ask():
        with serve(model=folder, env={"SPLITFIRE_CACHE_DIR": str(tmp_path / "cache")}) as stack:
            return generate(stack, REQUESTS), stack.log().count("rebuilding a damaged entry")

    completions, rebuilds = start_and_ask()
    assert rebuilds == 0 and all(completion.text for completion in completions)
    (entry,) = tmp_path.glob("cache/weights/*.blobs")
    sound = entry.read_bytes()
    flip_a_bit(entry)
    assert start_and_ask() == (completions, 1)
    assert entry.read_bytes() == sound


@pytest.mark.full
def test_a_flipped_bit_in_a_packed_folder_is_refused_even_with_its_weights_cached(tmp_path):
    packed = tmp_path / "packed"
    assert run("pack", servable_model("llama", tmp_path / "model"), packed).returncode == 0
    with serve(model=packed) as stack:
        generate(stack, REQUESTS)
    (weights,) = packed.glob("*.safetensors")
    flip_a_bit(weights)
    with running("serve", str(packed), *FREE_PORTS) as command:
        assert command.process.wait(60) == 1
        log = command.log()
    assert f"{weights} is damaged" in log.splitlines()[-1]
    assert "Traceback" not in log and "is serving" not in log
