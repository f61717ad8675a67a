import math
import signal
import subprocess

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH
from splitfire.v1.worker_pb2 import JobError
from support.fake_worker import CONTEXT, END_TOKEN
from support.stack import COMMAND, MODEL, wait_for

HI = [{"role": "user", "content": "Hi"}]


def test_generate_streams_text_and_ends_with_the_reason_and_usage(stub):
    request = ParseDict({"prompt": "a b", "sampling": {"max_tokens": 8, "temperature": 0}}, api.GenerateRequest())
    call = stub.Generate(request, metadata=[("x-request-id", "mine")])
    *earlier, last = responses = list(call)
    assert [response.text for response in responses] == [" word"] * 8
    assert (last.finish_reason, last.usage) == (FINISH_REASON_LENGTH, api.Usage(prompt_tokens=2, completion_tokens=8))
    assert not any(response.finish_reason or response.HasField("usage") for response in earlier)
    assert dict(call.initial_metadata())["x-request-id"] == "mine"


def test_several_replies_with_logprobs(stub, worker, encode):
    worker.script = encode("é🦩")
    sampling = {"n": 2, "logprobs": 3, "max_tokens": len(worker.script)}
    responses = list(stub.Generate(api.GenerateRequest(token_ids=[5], sampling=sampling)))
    for index in (0, 1):
        own = [response for response in responses if response.index == index]
        assert [token for response in own for token in response.token_ids] == worker.script
        assert b"".join(response.logprobs[0].chosen.token_bytes for response in own).decode() == "é🦩"
        assert [top.logprob for top in own[0].logprobs[0].top] == [-0.5, -1.5, -2.5]
    assert [response.HasField("usage") for response in responses] == [False] * (len(responses) - 1) + [True]


def test_both_apis_make_the_same_job(stub, client, worker):
    sampling = {"max_tokens": 2, "seed": 4, "temperature": 0.5}
    list(stub.Generate(api.GenerateRequest(messages=HI, sampling=sampling, cache_salt="s")))
    client.chat.completions.create(model=MODEL, messages=HI, **sampling, extra_body={"cache_salt": "s"})
    one, other = ((job.token_ids, job.sampling, job.cache_namespace) for job in worker.submitted)
    assert one == other


def test_the_small_calls(stub, gateway, encode):
    assert stub.ListModels(api.ListModelsRequest()).models == [api.Model(id=MODEL, max_model_len=CONTEXT, root=MODEL)]
    assert stub.Tokenize(api.TokenizeRequest(prompt="a 漢")).token_ids == encode("a 漢")
    chat_ids = stub.Tokenize(api.TokenizeRequest(messages=HI, add_generation_prompt=False)).token_ids
    assert stub.Detokenize(api.DetokenizeRequest(token_ids=chat_ids)).text.endswith("user\nHi<|im_end|>\n")
    with grpc.insecure_channel(gateway.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


@pytest.mark.parametrize(
    ("fields", "code", "said"),
    [
        ({}, "INVALID_ARGUMENT", "exactly one"),
        ({"prompt": "a", "token_ids": [5]}, "INVALID_ARGUMENT", "exactly one"),
        ({"token_ids": [-1]}, "INVALID_ARGUMENT", "token_ids"),
        ({"token_ids": [5] * CONTEXT}, "INVALID_ARGUMENT", str(CONTEXT)),
        ({"prompt": "a", "model": "other"}, "NOT_FOUND", "other"),
        ({"prompt": "a", "sampling": {"temperature": math.nan}}, "INVALID_ARGUMENT", "temperature"),
        ({"prompt": "a", "sampling": {"repetition_penalty": math.inf}}, "INVALID_ARGUMENT", "repetition_penalty"),
        ({"prompt": "a", "sampling": {"logit_bias": {5: math.nan}}}, "INVALID_ARGUMENT", "logit_bias"),
        ({"prompt": "a", "sampling": {"max_tokens": -1}}, "INVALID_ARGUMENT", "max_tokens"),
    ],
)
def test_bad_requests(stub, fields, code, said):
    with pytest.raises(grpc.RpcError) as failure:
        list(stub.Generate(api.GenerateRequest(**fields)))
    assert failure.value.code().name == code
    assert said in failure.value.details()


def test_a_workers_error_is_the_calls_status(stub, worker):
    worker.script = [5, JobError(code=8, message="no room")]
    with pytest.raises(grpc.RpcError) as failure:
        list(stub.Generate(api.GenerateRequest(prompt="a")))
    assert (failure.value.code(), failure.value.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "no room")


def chat_command(address):
    return [*COMMAND, "chat", "--grpc-port", address.rpartition(":")[2]]


def test_chat_keeps_its_history(gateway, worker, stub, encode):
    worker.script = [*encode("Fine."), END_TOKEN]
    done = subprocess.run(chat_command(gateway.grpc_address), input=b"Hi\n\nBye \xff\n", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"Fine.\nFine.\n", b"")
    history = [*HI, {"role": "assistant", "content": "Fine."}, {"role": "user", "content": "Bye \ufffd"}]
    assert worker.submitted[1].token_ids == stub.Tokenize(api.TokenizeRequest(messages=history)).token_ids


def test_ctrl_c_stops_only_the_reply(gateway, worker, encode):
    worker.script = encode("Well")
    with subprocess.Popen(chat_command(gateway.grpc_address), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        chat.stdin.write(b"Hi\n")
        chat.stdin.flush()
        assert chat.stdout.read(4) == b"Well"
        chat.send_signal(signal.SIGINT)
        wait_for(lambda: not worker.running)
        worker.script = [*encode("Bye"), END_TOKEN]
        assert chat.communicate(b"Again\n")[0] == b"\nBye\n"
    assert chat.returncode == 0


def test_chat_without_a_gateway_says_so(worker):
    done = subprocess.run(chat_command(worker.address), input="Hi\n", capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: no Splitfire server answers gRPC at {worker.address}")
    assert done.stderr.count("\n") == 1
