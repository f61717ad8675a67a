"""Streams a reply over gRPC, then has the model call a tool. Usage: python grpc_client.py [HOST:PORT]"""

import json
import sys

import grpc

from splitfire.v1.gateway_pb2 import TOOL_CHOICE_REQUIRED, GenerateRequest, Message, Tool
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import Sampling

stub = GatewayServiceStub(grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"))

question = Message(role="user", content="What is the capital of France?")
for response in stub.Generate(GenerateRequest(messages=[question], sampling=Sampling(max_tokens=16, temperature=0))):
    print(response.text, end="", flush=True)
print(f"\n({response.usage.completion_tokens} tokens)")

schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
request = GenerateRequest(
    messages=[Message(role="user", content="What is the weather in Paris?")],
    tools=[Tool(name="get_weather", description="Gives the weather in a city.", parameters=json.dumps(schema))],
    tool_choice=TOOL_CHOICE_REQUIRED,
    parallel_tool_calls=False,
    sampling=Sampling(temperature=0),
)
for response in stub.Generate(request):
    for call in response.tool_calls:
        print(f"call: {call.name} {call.arguments}")
