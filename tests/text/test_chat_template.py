import pytest
from structlog.testing import capture_logs
from transformers import AutoTokenizer

from splitfire.errors import Code, ConfigError, RequestError
from splitfire.text.chat_template import ChatTemplate, load_chat_template
from splitfire.text.tokenizer import Tokenizer

CHAT = [
    {"role": "user", "content": "<b>Xin chào</b> & 'hi'"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"z": "é", "a": 1}}}]},
    {"role": "user", "content": " two\nlines "},
]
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
    template = load_chat_template(model_folder, Tokenizer(model_folder).named_tokens, source)
    theirs = AutoTokenizer.from_pretrained(model_folder)
    for opening in (True, False):
        expected = theirs.apply_chat_template(CHAT, chat_template=source, tokenize=False, add_generation_prompt=opening)
        assert template.render(CHAT, add_generation_prompt=opening) == expected


def test_where_the_template_comes_from(make_sentencepiece, tmp_path):
    def rendered(folder, override=None):
        return load_chat_template(folder, {}, override).render(CHAT)

    assert load_chat_template(make_sentencepiece(), {}, None) is None
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    folder = make_sentencepiece(chat_template=named)
    assert rendered(folder) == "config"
    (folder / "chat_template.jinja").write_text("file")
    assert rendered(folder) == "file"
    (tmp_path / "mine.jinja").write_text("flag")
    assert rendered(folder, str(tmp_path / "mine.jinja")) == "flag"


@pytest.mark.parametrize(
    ("override", "cause"), [("absent.jinja", "cannot read"), ("{% if %}", "line 1"), ("", "empty")]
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_no_part_of_the_prompt(tmp_path, encoding):
    path = tmp_path / "chat_template.jinja"
    path.write_text("é\n{{ messages[0].role }}\n", encoding, newline="\r\n")
    for override in (None, str(path)):
        assert load_chat_template(tmp_path, {}, override).render(CHAT) == "é\nuser"


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"\xef\xbb\xbf\n", "empty"), (b"{% if %}", "line 1"), (b"\xe9", "UTF-8"), (b"a\0", "UTF-8")],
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
