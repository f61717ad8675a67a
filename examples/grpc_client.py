"""Streams an answer over gRPC, streams a tool call, and classifies a text."""

import argparse
import json
import os

import grpc

from splitfire.v1.gateway_pb2 import TOOL_CHOICE_REQUIRED, Choice, Constraint, GenerateRequest, Message, Tool
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import Sampling

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address", nargs="?", default="127.0.0.1:50051", help="the gateway's gRPC port, as HOST:PORT")
stub = GatewayServiceStub(grpc.insecure_channel(parser.parse_args().address))
metadata = [("authorization", f"Bearer {key}")] if (key := os.environ.get("SPLITFIRE_API_KEY")) else []

# Generate sends a message for each token. The last one has the usage.
request = GenerateRequest(
    messages=[Message(role="user", content="What is the capital of France?")],
    sampling=Sampling(max_tokens=16, temperature=0),
)
for response in stub.Generate(request, metadata=metadata):
    print(response.text, end="", flush=True)
print(f"\n({response.usage.completion_tokens} tokens)")

# tool_call_deltas has a call's arguments as they are written. tool_calls has each call again, once it is whole.
schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
request = GenerateRequest(
    messages=[Message(role="user", content="What is the weather in Paris?")],
    tools=[Tool(name="get_weather", description="Gives the weather in a city.", parameters=json.dumps(schema))],
    tool_choice=TOOL_CHOICE_REQUIRED,
    parallel_tool_calls=False,
    sampling=Sampling(temperature=0),
)
for response in stub.Generate(request, metadata=metadata):
    for delta in response.tool_call_deltas:
        print(f"call: {delta.name} " if delta.name else "", delta.arguments, sep="", end="", flush=True)
print()

# Complete takes the same request, and answers once.
request = GenerateRequest(
    messages=[Message(role="user", content="Is this review positive or negative? I loved every page.")],
    constraint=Constraint(choice=Choice(options=["positive", "negative"])),
    sampling=Sampling(temperature=0),
)
print("label:", stub.Complete(request, metadata=metadata, timeout=60).completions[0].text)
