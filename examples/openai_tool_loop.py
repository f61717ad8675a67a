"""Runs the model's tool calls until it answers. Usage: python openai_tool_loop.py [URL]"""

import json
import os
import sys

import openai

FORECASTS = {"Paris": "rain, 12 degrees", "Rome": "sun, 24 degrees"}
SCHEMA = {"type": "object", "properties": {"city": {"enum": list(FORECASTS)}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Gives the weather in a city.", "parameters": SCHEMA, "strict": True}

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("SPLITFIRE_API_KEY", "none"))
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

# A small model needs the push of "required", and the limit of "none". With a capable one, "auto" will do throughout.
for tool_choice in ("required", "auto", "none"):
    completion = client.chat.completions.create(
        model=model,
        messages=messages,
        tools=[{"type": "function", "function": TOOL}],
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=48,
    )
    messages.append(message := completion.choices[0].message)
    if not message.tool_calls:
        print(f"answer: {message.content}")
        break
    for call in message.tool_calls:
        forecast = FORECASTS[json.loads(call.function.arguments)["city"]]
        print(f"call: {call.function.name} {call.function.arguments} -> {forecast}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": forecast})
