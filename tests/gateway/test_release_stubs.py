"""A client with release 0.1.0's generated stubs still gets what it got.

A generated stub is a proto's descriptors, with the classes that are made from them. Those of the release came from
`buf build RELEASE --exclude-source-info --as-file-descriptor-set -o tests/release/stubs.binpb`.
"""

import json
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from support.fake_worker import CONTEXT, END_TOKEN
from support.scripted import HI

ROOT = Path(__file__).parents[2]
STUBS = ROOT / "tests/release/stubs.binpb"


@pytest.fixture
def call(rig):
    """Calls a method as those stubs do, and returns what they can read of its messages."""
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString(STUBS.read_bytes()).file:
        pool.Add(file)

    def call(name, **fields):
        method = pool.FindMethodByName(f"splitfire.v1.{name}")
        asks, answers = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        stub = channel.unary_stream(
            f"/splitfire.v1.{name.replace('.', '/')}", asks.SerializeToString, answers.FromString
        )
        messages = stub(asks(**fields), metadata=[("x-api-key", "key")])
        return [MessageToDict(each, preserving_proto_field_name=True) for each in messages]

    with grpc.insecure_channel(rig.gateway.grpc_address) as channel:
        yield call


def test_buf_finds_no_breaking_change():
    done = subprocess.run(
        [Path(sys.executable).with_name("buf"), "breaking", "--against", STUBS],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "")


def test_a_completion_is_one_message_a_token(rig, call):
    rig.say(" one two")
    one, two, _ = rig.worker.script
    usage = {"prompt_tokens": 1, "completion_tokens": 3}
    assert call("GatewayService.Generate", token_ids=[5], sampling={"temperature": 0}) == [
        {"text": " one", "token_ids": [one]},
        {"text": " two", "token_ids": [two]},
        {"token_ids": [END_TOKEN], "finish_reason": "FINISH_REASON_STOP", "usage": usage},
    ]


def test_a_long_call_comes_once_and_whole(rig, call):
    arguments = {"text": "a long line " * 30}
    rig.say(f"Hm.</think>[TOOL_CALLS]f[ARGS]{json.dumps(arguments)}")
    pieces = call("GatewayService.Generate", messages=HI, tools=[{"name": "f"}])
    [made] = [each for piece in pieces for each in piece.get("tool_calls", ())]
    assert (made["name"], json.loads(made["arguments"])) == ("f", arguments)
    assert ["".join(piece.get(name, "") for piece in pieces) for name in ("reasoning", "text")] == ["Hm.", ""]
    assert (len(pieces), pieces[-1]["finish_reason"]) == (len(rig.worker.script), "FINISH_REASON_TOOL_CALLS")


def test_the_unary_methods(rig, call):
    token_ids = rig.tokenizer.encode("a b<think>")
    assert call("GatewayService.Tokenize", prompt="a b<think>") == [{"token_ids": token_ids, "max_model_len": CONTEXT}]
    assert call("GatewayService.Detokenize", token_ids=token_ids) == [{"text": "a b<think>"}]
    assert call("GatewayService.ListModels") == [{"models": [{"id": "m", "max_model_len": CONTEXT}]}]
    assert [each["role"] for each in call("StatusService.GetStatus")[0]["services"]] == ["gateway", "decode"]
