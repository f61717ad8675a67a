"""The two places where the gateway reads gRPC's bytes itself."""

import asyncio
import random

import pytest
from google.protobuf.message import DecodeError

from splitfire.errors import RequestError
from splitfire.services.gateway.api.grpc.relay import FrameCursor
from splitfire.services.gateway.api.grpc.wire import check_wire
from splitfire.v1.gateway_pb2 import GenerateRequest

MESSAGE = {"role": "user", "content": "é", "name": "n", "reasoning": "r", "tool_call_id": "i"}
MESSAGE["tool_calls"] = [{"id": "i", "name": "f", "arguments": "{}"}]


def test_the_largest_requests_that_the_limits_allow_pass():
    chat = GenerateRequest(messages=[MESSAGE] * 10_000)
    batch = GenerateRequest(prompts=[{"token_ids": [150_000] * 16_384}] * 256)
    for request in (chat, batch):
        asyncio.run(check_wire(request.SerializeToString(), GenerateRequest.DESCRIPTOR))
    with pytest.raises(RequestError, match="131072 fields"):
        asyncio.run(check_wire(chat.SerializeToString() * 2, GenerateRequest.DESCRIPTOR))


def test_whatever_passes_has_nothing_that_protobuf_would_drop():
    sampling = {"temperature": 0.5, "seed": -1, "logit_bias": {-5: 1.0}, "stop": ["a"], "stop_token_ids": [1, 300]}
    original = GenerateRequest(messages=[MESSAGE], sampling=sampling, echo=True, constraint={"choice": {}})
    rng, passed = random.Random(0), 0

    async def passes(message):
        try:
            await check_wire(message, GenerateRequest.DESCRIPTOR)
        except RequestError:
            return False
        return True

    with asyncio.Runner() as runner:
        assert runner.run(passes(original.SerializeToString() + b"\x20\x05"))  # a list's item, not packed
        for _ in range(3000):
            message = bytearray(original.SerializeToString())
            message[rng.randrange(len(message))] = rng.randrange(256)
            try:
                request = GenerateRequest.FromString(bytes(message))
            except DecodeError:
                runner.run(passes(bytes(message)))
                continue
            whole = request.SerializeToString()
            request.DiscardUnknownFields()
            passed += (verdict := runner.run(passes(bytes(message))))
            assert verdict == (request.SerializeToString() == whole), message
    assert 300 < passed < 2700


@pytest.mark.parametrize("seed", range(20))
def test_a_frame_is_inserted_only_between_frames_and_outside_header_blocks(seed):
    rng, stream, boundaries = random.Random(seed), b"", []
    for _ in range(30):
        for kind, flags in rng.choice([[(0, 0)], [(0, 1)], [(1, 4)], [(1, 1), (9, 0), (9, 4)], [(4, 0)]]):
            payload = rng.randbytes(rng.choice([0, 1, 9, 300]))
            stream += len(payload).to_bytes(3) + bytes([kind, flags]) + rng.randbytes(4) + payload
        boundaries.append(len(stream))
    cursor, position = FrameCursor(), 0
    while position < len(stream):
        assert cursor.at_boundary == (position in boundaries)
        piece, to_boundary = stream[position : position + rng.choice([1, 5, 40, 1000])], rng.random() < 0.3
        end = position + len(piece)
        expected = min(end, *(each for each in boundaries if each >= position), end) if to_boundary else end
        position += cursor.advance(piece, to_boundary=to_boundary)
        assert position == expected
