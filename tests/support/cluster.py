"""Services that are started one by one, so that workers of several shapes can be paired without a restart."""

import json
import os
import re
from contextlib import contextmanager

import numpy as np
import torch
import transformers

from support.replies import chosen_logprobs
from support.stack import FREE_PORTS, START_LIMIT_S, fetch, running, wait_for

FULL = bool(os.environ.get("SPLITFIRE_TEST_FULL"))
SMALL_POOL = "--kv-cache-memory=64MiB"
OVER_GLOO = {"SPLITFIRE_RANK_TRANSPORT": "gloo"}


def shape_flags(tp, pp):
    return f"--tensor-parallel-size={tp}", f"--pipeline-parallel-size={pp}"


def logged(command, pattern):
    """Waits for the line, and gives the pattern's groups."""

    def found():
        assert command.process.poll() is None, f"it exited with status {command.process.returncode}:\n{command.log()}"
        return re.search(pattern, command.log())

    return wait_for(found, START_LIMIT_S).groups()


def address_of(service):
    return logged(service, r"ready +address=(\S+)")[0]


class Gateway:
    def __init__(self, command):
        self.grpc_address, http_address = logged(command, r"listening +grpc=(\S+) +http=(\S+)")
        self.url = f"http://{http_address}"
        wait_for(lambda: all(service["state"] == "ready" for service in self.status()["services"]), START_LIMIT_S)

    def status(self):
        return json.loads(fetch(f"{self.url}/status")[1])

    def service(self, role):
        return next(service for service in self.status()["services"] if service["role"] == role)


@contextmanager
def gateway_of(model, decode, prefill="none", kvstore="none"):
    flags = (f"--prefill={prefill}", f"--decode={decode}", f"--kvstore={kvstore}", "--drain-timeout=0")
    with running("gateway", str(model), *FREE_PORTS, *flags) as command:
        yield Gateway(command)


class _ProductsInFp32(torch.overrides.TorchFunctionMode):
    """The arithmetic of a bf16 product, which sums in fp32 and rounds once. Without bf16 hardware, torch's crawls."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and not kwargs:
            return function(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


class Oracle:
    def __init__(self, folder):
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._models = [load(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]

    @torch.no_grad()
    def distances(self, requests, replies):
        """The mean distance from `transformers` in fp32: of the replies, and of `transformers` in bf16."""

        def teacher_forced(model, request, reply):
            with _ProductsInFp32():
                logits = model(torch.tensor([[*request.token_ids, *reply.token_ids]])).logits[0]
            return chosen_logprobs(logits.float().log_softmax(-1).numpy(), request, reply)

        exact, rounded = (
            np.concatenate([teacher_forced(model, *pair) for pair in zip(requests, replies, strict=True)])
            for model in self._models
        )
        ours = np.concatenate([reply.logprobs for reply in replies])
        return np.abs(ours - exact).mean(), np.abs(rounded - exact).mean()
