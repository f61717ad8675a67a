"""A tool loop under Qwen3.5's published template, over each API with its real client."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from support.qwen_chats import ARGUMENTS, FUNCTION, LOOP, MARKERS, QUESTION, SCHEMA, needs_templates, template_of
from support.scripted import APIS, Answer, scripted_rig

pytestmark = needs_templates

CALLS = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nHuế\n</parameter>\n<parameter=zip>\n53000\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n<parameter=hours>\n[6, 18.5]\n"
    "</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather>\n<parameter=city>\n a\n<b> \n</parameter>\n</function>\n</tool_call>"
)
COMPLETION = f"Two places.\n</think>\n\nI will look.\n\n{CALLS}"
DEFINITIONS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def qwen(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    with scripted_rig(model_folder, folder, None, template_of("Qwen3.5-27B"), MARKERS, special=False) as rig:
        rig.theirs = PreTrainedTokenizerFast.from_pretrained(folder)
        yield rig


def chat_loop(qwen):
    messages = LOOP[:2]
    for _ in range(2):
        message = (
            qwen.openai.chat.completions.create(model="m", messages=messages, tools=DEFINITIONS).choices[0].message
        )
        pairs = zip(message.tool_calls, ["rain", "sun"], strict=True)
        messages = [*messages, message, *({"role": "tool", "tool_call_id": c.id, "content": text} for c, text in pairs)]
    return [json.loads(call.function.arguments) for call in message.tool_calls]


def responses_loop(qwen):
    items, tools = [QUESTION], [{"type": "function", **FUNCTION}]
    for _ in range(2):
        response = qwen.openai.responses.create(model="m", instructions="Be brief.", input=items, tools=tools)
        calls = [item for item in response.output if item.type == "function_call"]
        pairs = zip(calls, ["rain", "sun"], strict=True)
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in pairs]
        items = [*items, *response.output, *results]
    return [json.loads(call.arguments) for call in calls]


def messages_loop(qwen):
    messages = [QUESTION]
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    for _ in range(2):
        response = qwen.anthropic.messages.create(
            model="m", max_tokens=500, system="Be brief.", messages=messages, tools=tools, thinking={"type": "adaptive"}
        )
        calls = [block for block in response.content if block.type == "tool_use"]
        pairs = zip(calls, ["rain", "sun"], strict=True)
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in pairs]
        messages = [*messages, {"role": "assistant", "content": response.content}, {"role": "user", "content": results}]
    return [call.input for call in calls]


@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
def test_the_next_step_has_the_tokens_of_transformers_and_goes_on_from_the_completion(qwen, loop):
    qwen.say(COMPLETION)
    assert loop(qwen) == ARGUMENTS
    first, second = (list(job.token_ids) for job in qwen.worker.submitted[-2:])
    assert second == qwen.theirs.apply_chat_template(LOOP, DEFINITIONS, add_generation_prompt=True, return_dict=False)
    assert qwen.tokenizer.decode(second).startswith(qwen.tokenizer.decode(first + qwen.worker.script))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("closing", ["</think>\n\n", ""])
def test_reasoning_and_calls_come_apart_even_if_the_model_leaves_its_block_open(qwen, api, closing):
    call = "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
    qwen.say(f"Perhaps {call}? Yes.\n{closing}{call}\n{call}")
    assert qwen.ask(api, tool_choice="auto") == Answer(f"Perhaps {call}? Yes.", "", [{"n": 1}] * 2, "tool_calls")


def test_each_api_turns_thinking_off(qwen):
    qwen.say("Yes.")
    chat = qwen.openai.chat.completions.create(model="m", messages=[QUESTION], reasoning_effort="none")
    response = qwen.openai.responses.create(model="m", input=[QUESTION], reasoning={"effort": "none"})
    message = qwen.anthropic.messages.create(model="m", messages=[QUESTION], max_tokens=9)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text == "Yes."
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    expected = qwen.theirs.apply_chat_template([QUESTION], **options)
    assert [list(job.token_ids) for job in qwen.worker.submitted[-3:]] == [expected] * 3
