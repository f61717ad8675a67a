"""Each small template here behaves as a published one does."""

import json

import pytest

from splitfire.chat.chat_format import Chat, ChatFormat
from splitfire.chat.template import ChatTemplate, load_chat_template
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.formats import check_parser
from splitfire.chat.tools.history import earlier_call
from splitfire.errors import ConfigError, RequestError
from splitfire.tokenizer.tokenizer import Tokenizer
from support.tool_samples import CALLS, SAMPLES, TOOLS, deepseek

USER = {"role": "user", "content": "Hi"}
HISTORY = [
    USER,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [earlier_call(f"id-{name}", name, given) for name, given in CALLS],
    },
    {"role": "tool", "tool_call_id": "id-weather-now", "content": "sun"},
    {"role": "tool", "tool_call_id": "id-weather", "content": "rain"},
]
ARGUMENTS = '{"city": "Huế", "days": 2}'
LISTS_TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"


def with_calls(call, check="", condition="true"):
    """Returns a template that shows a result's id, and a call's only if `call` does."""
    return (
        LISTS_TOOLS
        + "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}{{ m.tool_call_id }}"
        + f"{{% if m.tool_calls and {condition} %}}{check}"
        + f"{{% for c in m.tool_calls %}}({call}){{% endfor %}}{{% endif %}}"
        + "|{% endfor %}"
    )


@pytest.fixture(scope="module")
def tokenizer(make_sentencepiece):
    markers = {"267": {"content": "[TOOL_CALLS]", "special": True}, "268": {"content": "[ARGS]", "special": False}}
    return Tokenizer(make_sentencepiece(added_tokens_decoder=markers))


@pytest.fixture
def chat_format(tokenizer):
    return lambda source, parser=None: ChatFormat(ChatTemplate(source, tokenizer.named_tokens), tokenizer, parser)


@pytest.fixture
def render(chat_format):
    def render(source, parser=None, messages=HISTORY, tools=TOOLS, choice="auto", **options):
        return chat_format(source, parser).render(Chat(messages, tool_use=ToolUse(tools, choice), **options))

    return render


@pytest.mark.parametrize("name", SAMPLES)
def test_the_format_is_detected(chat_format, name):
    signs = SAMPLES[name] + ("ipython" if name in ("llama3_json", "pythonic") else "")
    assert chat_format(f"{{# {signs} #}}").format.name == name


def test_the_flag_overrides_the_template(chat_format):
    assert chat_format("<tool_call>", "llama4_pythonic").format.name == "pythonic"
    assert chat_format("[TOOL_CALLS]", "mistral").format.name == "mistral_list"
    assert chat_format("[TOOL_CALLS][ARGS]", "mistral").format.name == "mistral_args"
    with pytest.raises(ConfigError, match=r"hermes.*not 'nope'"):
        check_parser("nope")


@pytest.mark.parametrize(
    ("call", "condition"),
    [
        ("{{ c.function.arguments | tojson }}", "true"),
        ("{{ '' + c.function.arguments }}", "true"),
        ("{{ c.function.arguments }}", "true"),
        ("{{ '' + c.function.arguments }}", "m.content is none"),
    ],
)
def test_arguments_come_as_the_template_wants_and_results_in_order(render, call, condition):
    assert render(with_calls(call, condition=condition), "hermes") == (
        f"[weather][weather-now]user:Hi|assistant:({ARGUMENTS})({{}})|tool:rainid-weather|tool:sunid-weather-now|"
    )


@pytest.mark.parametrize(
    ("parser", "ids"),
    [("mistral", ["000000002", "000000003"]), ("kimi_k2", ["functions.weather:2", "functions.weather-now:3"])],
)
def test_ids_are_those_that_the_model_knows(render, parser, ids):
    text = render(with_calls("{{ c.id }}{{ c.function.arguments | tojson }}"), parser, HISTORY * 2)
    assert text.endswith(f"assistant:({ids[0]}{ARGUMENTS})({ids[1]}{{}})|tool:rain{ids[0]}|tool:sun{ids[1]}|")


def test_a_template_of_single_calls_gets_them_in_turn(render):
    check = "{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
    text = render(with_calls("{{ c.function.arguments | tojson }}", check), "llama3_json")
    assert text.endswith(f"assistant:({ARGUMENTS})|tool:rainid-weather|assistant:({{}})|tool:sunid-weather-now|")


def test_calls_that_a_template_would_drop_are_written_for_it(render):
    text = render(LISTS_TOOLS + PLAIN + "{# <|tool_call|> #}")
    assert text == f"[weather][weather-now]user:Hi|assistant:{SAMPLES['granite']}|tool:rain|tool:sun|"


def test_tools_that_a_template_would_drop_are_shown_in_the_models_format(render):
    source = with_calls("{{ c.function.arguments }}").removeprefix(LISTS_TOOLS)
    system, rest = render(source, "deepseek_v31").split("|user:Hi|")
    assert json.dumps(TOOLS[0].parameters) in system and deepseek("<|tool_sep|>") in system
    assert rest.startswith(f"assistant:({ARGUMENTS})")


def test_a_template_that_knows_no_tools(render):
    results = "<tool_response>\nrain\n</tool_response>\n<tool_response>\nsun\n</tool_response>"
    turns = f"user:Hi|assistant:{SAMPLES['hermes']}|user:{results}|"
    text = render(PLAIN, messages=[{"role": "system", "content": "Be brief."}, *HISTORY])
    assert text.startswith("system:Be brief.\n\nYou can use") and "weather-now" in text and text.endswith(turns)
    assert render(PLAIN, choice="none") == turns
    assert render("{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN).startswith("user:You can use")


def test_a_models_second_template_is_for_tools(make_sentencepiece, tokenizer):
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": LISTS_TOOLS + "<tool_call>"}]
    chat_format = ChatFormat(load_chat_template(make_sentencepiece(chat_template=named), {}, None), tokenizer)
    assert chat_format.render(Chat([USER])) == "user:Hi|"
    assert chat_format.render(Chat([USER], tool_use=ToolUse(TOOLS[:1]))) == "[weather]<tool_call>"


def test_template_variables(render):
    assert render("{{ a }}{{ documents }}", tools=(), template_variables={"a": 1, "documents": [2]}) == "1[2]"
    for name in (
        "messages",
        "tools",
        "add_generation_prompt",
        "bos_token",
        "raise_exception",
        "range",
        "chat_template",
    ):
        with pytest.raises(RequestError, match=f"must not set {name}"):
            render(PLAIN, template_variables={name: ""})


def test_a_final_message_is_continued_outside_the_reasoning(render):
    messages = [USER, {"role": "assistant", "content": "So"}]
    assert render(PLAIN + "<think>", None, messages, (), continue_final_message=True) == "user:Hi|assistant:So"
    with pytest.raises(RequestError, match="can be continued"):
        render(PLAIN, None, [USER, USER], continue_final_message=True)


def test_only_chats_that_need_a_parser_get_one(chat_format, tokenizer):
    def form(source, prompt, tools=()):
        return chat_format(source).output_format(Chat([USER], tool_use=ToolUse(tools)), tokenizer.encode(prompt))

    assert form("[TOOL_CALLS][ARGS]", "a") is None and form("</think>", "a<think>\n\n</think>\n\n") is None
    assert form("</think>", "a<think>\n").reasoning.opened and not form("[THINK]", "a").reasoning.opened
    special_ids = form("[TOOL_CALLS][ARGS]", "a", TOOLS).special_ids
    assert {marker: tokenizer.decode([token_id]) for marker, token_id in special_ids.items()} == {
        "[TOOL_CALLS]": "[TOOL_CALLS]"
    }


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (ToolUse([Tool("a b")]), "letters"),
        (ToolUse([Tool("a"), Tool("a")]), "twice"),
        (ToolUse([Tool("a", parameters={"type": "array"})]), "object"),
        (ToolUse(TOOLS, "maybe"), "maybe"),
        (ToolUse(TOOLS, "required", ["a"]), "not in tools"),
        (ToolUse([], "required"), "no tools"),
    ],
)
def test_bad_tools_are_refused(chat_format, use, cause):
    with pytest.raises(RequestError, match=cause):
        chat_format(PLAIN).render(Chat([USER], tool_use=use))
