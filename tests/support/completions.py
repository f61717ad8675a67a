"""Asking a real stack for completions over gRPC, and reading its counters."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import numpy as np

from splitfire.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.stack import wait_for

STORY = (
    "The ferry left the harbour an hour late, because the pilot had gone looking for his dog. By then the fog had "
    "lifted, and we could see the island, low and brown, with one white house at its northern end. My aunt had lived "
    "there for thirty years. She kept bees, mended nets for the neighbours, and wrote to us every spring to say that "
    "the roof would not last another winter. Nobody believed her until the letters stopped. So I packed a hammer, a "
    "box of nails and two loaves of bread, and asked the office for a week off. On the crossing I sat beside a teacher "
    "who was taking forty new books to the island's school, and she told me what had happened in the great storm."
)


@dataclass(frozen=True)
class Completion:
    """Two completions are equal if their text, tokens and log-probabilities are, bit for bit."""

    text: str
    token_ids: list
    logprob_bytes: list = field(repr=False)  # each position's message, with the likeliest tokens
    logprobs: list
    cached_tokens: int = field(compare=False)


def story_tokens(stack):
    with grpc.insecure_channel(stack.grpc_address) as channel:
        return list(GatewayServiceStub(channel).Tokenize(TokenizeRequest(prompt=STORY)).token_ids)


def request_of(token_ids, max_tokens, **sampling):
    defaults = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 3}
    return GenerateRequest(token_ids=token_ids, sampling=defaults | sampling)


def generate(stack, requests, salt="", at_once=16):
    """The completions, in the order of the requests."""

    def ask(request):
        salted = GenerateRequest(cache_salt=salt)
        salted.MergeFrom(request)
        pieces = list(GatewayServiceStub(channel).Generate(salted, timeout=120))
        positions = [position for piece in pieces for position in piece.logprobs]
        completion = Completion(
            text="".join(piece.text for piece in pieces),
            token_ids=[token_id for piece in pieces for token_id in piece.token_ids],
            logprob_bytes=[position.SerializeToString() for position in positions],
            logprobs=[position.chosen.logprob for position in positions],
            cached_tokens=pieces[-1].usage.cached_tokens,
        )
        assert len(completion.token_ids) == len(completion.logprobs) == request.sampling.max_tokens
        return completion

    with grpc.insecure_channel(stack.grpc_address) as channel, ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(ask, requests))


def wait_until_idle(stack, timeout_s=10):
    def nothing_is_held():
        return not any(service["requests"] or service["blocks_in_use"] for service in stack.status()["services"])

    wait_for(nothing_is_held, timeout_s)


def chosen_logprobs(table, request, completion):
    """Of a [position, token] table over the prompt and its completion, the entries of the completion's tokens."""
    return table[len(request.token_ids) - 1 + np.arange(len(completion.token_ids)), completion.token_ids]
