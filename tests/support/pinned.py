"""Tiny checkpoints whose bytes never change, and what Splitfire makes of them.

tests/release/checkpoints.json has each one's config and tensor names, as `transformers` saved them. The values come
from a hash of the tensor's name, so they depend on no library's random generator.
"""

import hashlib
import itertools
import json
import math
import platform
import re
from pathlib import Path
from unittest import mock

import numpy as np

from splitfire.config import Device, KernelChoice, WorkerConfig
from splitfire.engine.fit import fit_shard
from splitfire.engine.jobs import Token
from splitfire.engine.policy import DECODE, PREFILL
from splitfire.engine.runner import Runner
from splitfire.engine.sampler import SamplingParams
from support.checkpoints import write_safetensors
from support.engine_rig import Rig, make_job
from support.stack import fetch

FOLDER = Path(__file__).parents[1] / "release"
PUBLISHED = Path(__file__).parents[3] / "shared/published"
CHECKPOINTS = json.loads((FOLDER / "checkpoints.json").read_text())
INSTRUCTION_SETS = ("avx512bf16", "avx512", "avx2", "portable")
PROMPT = [index**2 * 7919 % 211 for index in range(1, 71)]  # two full blocks and a part, longer than every window
COMPLETION_TOKENS = 4
STORED_MODEL = "qwen2"  # it has three KV groups
STORED_CALLERS = [("", ""), ("", "pepper"), ("key-of-a-tenant", ""), ("key-of-a-tenant", "pepper")]  # API key, salt
_SCALES = {"I32": 0.03, "F8_E4M3": 0.0025}  # by the quantised values' dtype


def pinned_tensors(name):
    """A tensor is (dtype, shape, bytes)."""
    kinds = {
        "".join(parts): (dtype, tuple(map(int, shape)))
        for pattern, (dtype, *shape) in ((key, text.split()) for key, text in CHECKPOINTS[name]["tensors"].items())
        for parts in itertools.product(*(part.split(",") for part in re.split("[{}]", pattern)))
    }
    scale = next((_SCALES[dtype] for dtype, _ in kinds.values() if dtype in _SCALES), None)
    return {tensor: (*kind, _values(tensor, *kind, scale)) for tensor, kind in kinds.items()}


def _values(name, dtype, shape, scale):
    """Only correctly rounded operations, which give the same bits everywhere."""
    count = math.prod(shape)
    noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * count), np.uint8).reshape(4, count)
    if dtype == "I32":
        return noise.tobytes()
    if dtype == "F8_E4M3":
        return (noise[0] & 0xF7).tobytes()  # never NaN
    values = (noise.sum(0) - 510.0) / 1000  # their standard deviation is 0.15
    values = (1 + values) * scale if ".weight_scale" in name else values + ("norm" in name)
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype({"F16": "<f2", "F32": "<f4"}[dtype]).tobytes()


def pinned_model(name, folder, tensors=None):
    """A folder that can be served."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CHECKPOINTS[name]["config"]))
    words = {"type": "WordLevel", "vocab": {f"w{token_id}": token_id for token_id in range(211)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
    write_safetensors(folder / "model.safetensors", tensors or pinned_tensors(name))
    return folder


def short_hash(pieces):
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def shortest(values):
    """With the fewest digits that keep each one's fp32 bits."""
    return [float(str(np.float32(value))) for value in values]


def platform_arithmetic():
    """Names what decides bits beside our kernels: numpy's sines and cosines round differently without FMA."""
    angles = np.arange(1 << 14, dtype=np.float32) / 128
    return f"{platform.machine()} {short_hash([np.cos(angles).tobytes(), np.sin(angles).tobytes()])}"


def observe(folder, instruction_set):
    """What a worker derives from the model on any machine, and what it computes with this instruction set."""
    config = WorkerConfig(str(folder), weight_cache_bytes=0, device=Device.CPU, kernels=KernelChoice.NATIVE, threads=1)
    with mock.patch.dict("os.environ", SPLITFIRE_CPU_ISA=instruction_set):
        fit = fit_shard(config, 128)
    runner, store = Runner(fit, fit.load_weights(), [32]), {}
    assert instruction_set in runner.kernels_name
    job = make_job(1, PROMPT, COMPLETION_TOKENS, sampling=SamplingParams(temperature=0, logprobs=0))
    prefill, decode = Rig(PREFILL, runner=runner, store=store), Rig(DECODE, runner=runner)
    prefill.run(job)
    decode.run(job)
    tokens = [update for update in decode.updates[job.id] if isinstance(update, Token)]
    identity = {
        "config_digest": runner.config_digest,
        "weights_digest": runner.weights_digest,
        "cache_root": decode.engine.cache_root.hex(),
        "block_keys": f"{len(store)} {short_hash(sorted(store))}",
    }
    return identity, {
        "tokens": [each.token_id for each in tokens],
        "logprobs": shortest(each.logprobs.logprob for each in tokens),
        "kv": short_hash(store[key].tobytes() for key in sorted(store)),
    }


def complete(stack, api_key="", salt=""):
    """The prompt's completion over HTTP: its tokens, their log-probabilities, and how much of the prompt was cached."""
    body = {"prompt": PROMPT, "max_tokens": COMPLETION_TOKENS, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    status, text = fetch(f"{stack.url}/v1/completions", body | ({"cache_salt": salt} if salt else {}), headers)
    assert status == 200, text
    answer = json.loads(text)
    scores = answer["choices"][0]["logprobs"]
    token_ids = [int(token.strip().removeprefix("w")) for token in scores["tokens"]]
    return token_ids, scores["token_logprobs"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]
