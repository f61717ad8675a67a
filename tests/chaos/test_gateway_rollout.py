"""Each of two gateways is replaced in turn, under load from Python's and Node's gRPC and from the openai client."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import openai
import pytest

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.balancer import balancing
from support.cluster import SMALL_POOL, Gateway, address_of
from support.retries import RETRYING
from support.stack import MODEL, running, wait_for
from support.traffic import Traffic

PROMPT, TOKENS, ROUNDS = "The capital of France is", 6, 3
HERE = Path(__file__).parent

pytestmark = [
    pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"),  # openai marks /v1/completions so
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("npm"), reason="needs Node"),
]


@pytest.mark.timeout(900)
def test_no_request_fails(tmp_path):
    node = shutil.copytree(HERE / "node", tmp_path / "node")
    subprocess.run(["npm", "install", "--silent", "--no-audit", "--no-fund"], cwd=node, check=True)
    with ExitStack() as held:
        decode = address_of(held.enter_context(running("decode", MODEL, "--port=0", "--kvstore=none", SMALL_POOL)))

        def start(*addresses):
            port, grpc_port = [address.rpartition(":")[2] for address in addresses] or ("0", "0")
            flags = (f"--port={port}", f"--grpc-port={grpc_port}", f"--decode={decode}", "--prefill=none")
            gateway = Gateway(command := held.enter_context(running("gateway", MODEL, *flags, "--kvstore=none")))
            gateway.command = command
            return gateway

        gateways = [start(), start()]
        target = "ipv4:" + ",".join(gateway.grpc_address for gateway in gateways)
        channel = held.enter_context(grpc.insecure_channel(target, [("grpc.service_config", RETRYING)]))
        stub = GatewayServiceStub(channel)
        url, healthy = held.enter_context(balancing([gateway.url for gateway in gateways]))
        client = held.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="none"))

        def over_grpc(_):
            request = GenerateRequest(prompt=PROMPT, sampling={"max_tokens": TOKENS, "temperature": 0})
            return "".join(response.text for response in stub.Generate(request))

        def over_http(asked):
            request = {"model": MODEL, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
            answer = client.completions.create(**request, stream=asked["stream"])
            return "".join(each.choices[0].text for each in (answer if asked["stream"] else [answer]))

        expected, outcomes = over_grpc(None), tmp_path / "outcomes"
        request = json.dumps({"prompt": PROMPT, "sampling": {"maxTokens": TOKENS, "temperature": 0}})
        command = ["node", node / "load.js", HERE.parents[1] / "protos", target, RETRYING, request]
        with (
            outcomes.open("w") as lines,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=lines) as node_load,
            Traffic(over_grpc, [{}], 2, endless=True) as grpc_load,
            Traffic(over_http, [{"stream": True}, {"stream": False}], 2, endless=True) as http_load,
        ):

            def wait_for_all_clients():
                before = outcomes.read_text().count("\n")
                grpc_load.wait_for_completions(8)
                http_load.wait_for_completions(8)
                wait_for(lambda: outcomes.read_text().count("\n") >= before + 8, 120)

            for index in (0, 1) * ROUNDS:
                wait_for_all_clients()
                old = gateways[index]
                old.command.process.terminate()
                assert old.command.process.wait(60) == 0
                assert "cut short" not in old.command.log()
                gateways[index] = start(old.url, old.grpc_address)
                wait_for(lambda: len(healthy) == 2)
            wait_for_all_clients()
        node_texts = [json.loads(line) for line in outcomes.read_text().splitlines()]
        print(f"\nPython gRPC {len(grpc_load.texts)}, Node gRPC {len(node_texts)}, openai {len(http_load.texts)}")
        assert node_load.returncode == 0 and "Paris" in expected
        assert {*node_texts, *(text for _, text in grpc_load.texts + http_load.texts)} == {expected}
