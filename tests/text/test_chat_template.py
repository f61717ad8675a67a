import json

import pytest
from structlog.testing import capture_logs
from transformers import AutoTokenizer

from splitfire.chat.template import ChatTemplate, load_chat_template
from splitfire.errors import Code, ConfigError, RequestError
from splitfire.tokenizer.tokenizer import Tokenizer

CHAT = [
    {"role": "user", "content": "<b>Xin chào</b> & 'hi'"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"z": "é", "a": 1}}}]},
    {"role": "user", "content": " two\nlines "},
]
SHOWN = "{{ messages[0].content }}"
TEMPLATES = {
    "the model's own": None,
    "tojson": "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
    "whitespace": "{% for m in messages %}\n  {% if m.content %}\n {{ m.content }}\n {% endif %}\n{% endfor %}\n",
    "loop controls": "{% for i in [0, 1, 2] %}{% if not i %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
    "generation": "{% set x = 1 %}{% generation %}\n{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
    "variables": "{{ bos_token }}{{ eos_token }}{{ tools is none }}{{ documents }}{{ nothing }}",
    "time": "{{ strftime_now('%Y') }}",
}


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_rendering_matches_transformers(model_folder, source):
    source = source and SHOWN + source
    template = load_chat_template(model_folder, Tokenizer(model_folder).named_tokens, source)
    theirs = AutoTokenizer.from_pretrained(model_folder)
    for opening in (True, False):
        expected = theirs.apply_chat_template(CHAT, chat_template=source, tokenize=False, add_generation_prompt=opening)
        assert template.render(CHAT, add_generation_prompt=opening) == expected


def test_where_the_template_comes_from(make_sentencepiece, tmp_path):
    def rendered(folder, override=None):
        return load_chat_template(folder, {}, override).render(CHAT).removeprefix(CHAT[0]["content"])

    assert load_chat_template(make_sentencepiece(), {}, None) is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": SHOWN + "config"}]
    folder = make_sentencepiece(chat_template=named)
    assert rendered(folder) == "config"
    (folder / "chat_template.jinja").write_text(SHOWN + "file")
    assert rendered(folder) == "file"
    (tmp_path / "mine.jinja").write_text(SHOWN + "flag")
    assert rendered(folder, str(tmp_path / "mine.jinja")) == "flag"


@pytest.mark.parametrize("name", ["chat_template.json", "tokenizer_config.JSON", "template.txt", None])
@pytest.mark.parametrize("listed", [False, True])
def test_a_json_file_gives_the_template_inside_it(tmp_path, name, listed):
    source = SHOWN + '\n"é"'
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": source}]
    text = json.dumps({"bos_token": "<s>", "chat_template": named if listed else source}, indent=2)
    if name:
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    template = load_chat_template(tmp_path, {}, str(tmp_path / name) if name else text)
    assert template.render(CHAT) == CHAT[0]["content"] + '\n"é"'
    assert template.for_tools.source == ("tools" if listed else source)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"bos_token": "<s>"}', 'no "chat_template"'),
        ("[1]", 'no "chat_template"'),
        ('{"chat_template": "{{ messages }}",}', "invalid JSON"),
        ('{"chat_template": "chatml"}', "never shows the messages"),
    ],
)
def test_a_json_file_with_no_usable_template_is_refused(tmp_path, text, cause):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load_chat_template(tmp_path, {}, str(tmp_path / "mine.json"))


def test_a_template_that_wants_a_list_of_parts_gets_one(tmp_path):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}|{% endfor %}{% endfor %}"
    assert load_chat_template(tmp_path, {}, source).render(CHAT) == "".join(turn["content"] + "|" for turn in CHAT)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("absent.jinja", "cannot read"),
        ("chatml", "cannot read"),
        ("{% if %}", "line 1"),
        ("", "empty"),
        ("{{ .System }} {{ .Prompt }}", "line 1"),
        ("USER: {{ prompt }}", "never shows the messages"),
        ("{% for m in messages %}{{ m.role }}: {{ m.value }}{% endfor %}", "never shows the messages"),
    ],
)
def test_a_bad_override_is_refused_at_once(tmp_path, override, cause):
    with pytest.raises(ConfigError, match=cause):
        load_chat_template(tmp_path, {}, override)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ 1 + messages[0].content }}", "unsupported operand"),
    ],
)
def test_a_failing_template_fails_the_request(source, cause):
    with pytest.raises(RequestError, match=cause):
        ChatTemplate(source, {}).render(CHAT)


def test_a_byte_order_mark_is_no_part_of_the_prompt(tmp_path):
    path = tmp_path / "chat_template.jinja"
    path.write_text("é\n{{ messages[-1].content }}\n", "utf-8-sig", newline="\r\n")
    for override in (None, str(path)):
        assert load_chat_template(tmp_path, {}, override).render(CHAT) == "é\n two\nlines "


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n", "empty"),
        (b"{% if %}", "line 1"),
        (b"\xe9", "UTF-8"),
        (b"a\0", "UTF-8"),
        (SHOWN.encode("utf-16"), "UTF-8"),
        (b"chatml\n", "never shows the messages"),
    ],
)
def test_a_bad_file_stops_the_start_or_if_it_is_the_models_only_chats(tmp_path, data, cause):
    path = tmp_path / "chat_template.jinja"
    path.write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        load_chat_template(tmp_path, {}, str(path))
    with capture_logs() as logs:
        template = load_chat_template(tmp_path, {}, None)
    assert cause in logs[0]["cause"]
    with pytest.raises(RequestError, match=f"model's chat template.*{cause}") as failure:
        template.render(CHAT)
    assert failure.value.code == Code.INTERNAL


def test_roles_depend_on_the_template():
    plain, aware = "{{ messages[0].role }}", "{{ messages[0].role }}{# 'developer', 'ipython' #}"
    assert ChatTemplate(plain, {}).render([{"role": "developer"}]) == "system"
    assert ChatTemplate(aware, {}).render([{"role": "developer"}]) == "developer"
    assert ChatTemplate(aware, {}).render([{"role": "ipython"}]) == "ipython"
    with pytest.raises(RequestError, match=r"messages\[0\].role"):
        ChatTemplate(plain, {}).render([{"role": "ipython"}])
