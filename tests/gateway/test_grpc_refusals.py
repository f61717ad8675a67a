"""What a gRPC client is told when it is refused, and what its retry policy makes of that."""

import json
import re

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from splitfire.v1.gateway_pb2 import Constraint, GenerateRequest, Message, TokenizeRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import Sampling
from support.fake_worker import CONTEXT, FakeWorker, gateway_for
from support.retries import RETRYING
from support.stack import fetch, wait_for

UNKNOWN_FIELD = b"\xfa\x06\x01a"  # a string numbered 111


def refusal_of(responses):
    with pytest.raises(grpc.RpcError) as failure:
        list(responses)
    call, trailers = failure.value, dict(failure.value.trailing_metadata())
    status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
    assert (status.code, status.message) == (call.code().value[0], call.details())
    details = {}
    for detail in status.details:
        name = detail.TypeName().removeprefix("google.rpc.")
        details[name] = getattr(error_details_pb2, name).FromString(detail.value)
    return call, trailers, details


@pytest.mark.parametrize(
    ("fields", "body"),
    [
        ({"prompt": "a", "sampling": {"temperature": 2.5}}, {"prompt": "a", "temperature": 2.5}),
        ({"prompt": "a", "model": "é" * 5000}, {"prompt": "a", "model": "é" * 5000}),
        ({"prompt": "a " * CONTEXT}, {"prompt": "a " * CONTEXT}),
    ],
    ids=["temperature", "model", "context"],
)
def test_a_refusal_is_trailers_only_and_says_what_https_does(stub, gateway, fields, body):
    call, trailers, details = refusal_of(stub.Generate(GenerateRequest(**fields), metadata=[("x-request-id", "mine")]))
    error = json.loads(fetch(f"{gateway.url}/v1/completions", body)[1])["error"]
    assert not call.initial_metadata()
    assert (trailers["x-request-id"], trailers["grpc-retry-pushback-ms"]) == ("mine", "-1")
    assert call.details() == re.sub(
        r"^This model's maximum context [^:]*: ", "", error.pop("message")
    )  # OpenAI's words
    assert dict(details["ErrorInfo"].metadata) == {name: value for name, value in error.items() if value}
    assert details["BadRequest"].field_violations[0].field == error["param"]


def test_a_retry_policy_outlasts_a_full_queue():
    with (
        FakeWorker() as worker,
        gateway_for(worker, flags=("--max-queued-requests", "0")) as gateway,
        grpc.insecure_channel(gateway.grpc_address) as plain,
        grpc.insecure_channel(gateway.grpc_address, [("grpc.service_config", RETRYING)]) as retrying,
    ):
        worker.script = [5]
        filling = GenerateRequest(prompts=[{"text": "a"}] * 2, sampling={"n": 128})
        request = GenerateRequest(prompt="a", sampling={"max_tokens": 1})
        next(full := GatewayServiceStub(plain).Generate(filling))

        call, trailers, details = refusal_of(GatewayServiceStub(plain).Generate(request))
        assert (call.code(), trailers["grpc-retry-pushback-ms"]) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "1000")
        assert details["RetryInfo"].retry_delay.seconds == 1

        patient = GatewayServiceStub(retrying).Generate(request)
        wait_for(lambda: gateway.services()[0]["rejected_requests"] >= 2)
        full.cancel()
        assert [response.token_ids for response in patient] == [[5]]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": "a", "constraint": Constraint.FromString(UNKNOWN_FIELD)}, "constraint sets field 111"),
        ({"prompt": "a", "sampling": Sampling.FromString(UNKNOWN_FIELD)}, "sampling sets field 111"),
        ({"messages": [Message.FromString(b"\x0a\x04user" + UNKNOWN_FIELD)]}, "messages sets field 111"),
    ],
)
def test_a_field_of_a_newer_client_is_not_ignored(stub, fields, named):
    with pytest.raises(grpc.RpcError, match=named) as failure:
        list(stub.Generate(GenerateRequest(**fields), timeout=5))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_nor_is_one_in_a_unary_call(stub):
    with pytest.raises(grpc.RpcError, match="the request sets field 111"):
        stub.Tokenize(TokenizeRequest.FromString(b"\x12\x01a" + UNKNOWN_FIELD))
