"""Control tokens that a client spells stay text, with any template and either kind of tokeniser."""

import base64
import html
import json
import pickle
import random
import re

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from splitfire.chat.chat_format import Chat, ChatFormat
from splitfire.chat.template import ChatTemplate, load_chat_template
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.history import earlier_call
from splitfire.errors import RequestError
from splitfire.tokenizer.tokenizer import Tokenizer
from support.cluster import FULL
from support.histories import CONTROL_TOKEN
from support.pinned import PUBLISHED

FAMILIES = re.compile(
    r"--(Qwen3-(0|Coder)|DeepSeek-V3$|Llama-3|Mistral|Ministral|Kimi-K2|granite|SmolLM3|gpt-oss-20|gemma-(3-1|4)|GLM-4)"
    + "|." * FULL
)
TEMPLATES = [path for path in sorted(PUBLISHED.glob("*/chat_template.jinja")) if FAMILIES.search(path.parent.name)]
TOKEN = re.compile(CONTROL_TOKEN + r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
DELIMITER = re.compile(r"<\|(?:im_\w+|eot_id|start|end|channel|message|user)\|>|<.{,9}turn.?>|\[/?INST\]|<.User.>|</s>")
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ CONTENT }}<|im_end|>{% endfor %}"


def save_json(folder, tokens, normalizer=None):
    """A token for each byte. As in DeepSeek's, most control tokens are not marked special, and are normalised."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.normalizer = normalizer
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens([AddedToken(token, normalized=True) for token in tokens])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return Tokenizer(folder)


def save_tiktoken(folder, tokens):
    lines = (base64.b64encode(bytes([byte])) + b" %d\n" % byte for byte in range(256))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {256 + at: {"content": token} for at, token in enumerate([*tokens, "<s>", "</s>"])}
    config = {"bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def encoder(tokenizer, source):
    chat_format = ChatFormat(ChatTemplate(source, tokenizer.named_tokens), tokenizer)
    return lambda chat: chat_format.encode(chat_format.render(chat), add_special_tokens=False)


def added_in(tokenizer, token_ids):
    return [tokenizer.decode([token_id]) for token_id in token_ids if token_id >= 256]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def history(text, delimiters):
    """`text` in every place that may hold no control token, and `delimiters` in the rest."""
    schema = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
    messages = [
        turn("system", delimiters),
        turn("user", text, name=text),
        turn("assistant", "", tool_calls=[earlier_call(text, text, {text: text, "zoo": [text]})]),
        turn("tool", text, tool_call_id=text, name=text),
        turn("assistant", delimiters, reasoning_content=delimiters),
        turn("user", text),
    ]
    tools = [Tool("look", text, schema)]
    return Chat(messages, tool_use=ToolUse(tools), template_variables={"documents": [{"title": text, "text": text}]})


@pytest.mark.parametrize("save", [save_json, save_tiktoken])
@pytest.mark.parametrize(
    "path",
    TEMPLATES or [pytest.param(None, marks=pytest.mark.skip(reason="the published templates are not here"))],
    ids=lambda path: path and path.parent.name,
)
def test_no_part_of_a_history_adds_a_control_token(tmp_path, path, save):
    source = path.read_text()
    tokens = sorted(set(TOKEN.findall(source)) | {"<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"})
    tokenizer = save(tmp_path, tokens)
    encode = encoder(tokenizer, source)
    text = "a " + " ".join(token for token in tokens if token in source) + "<s></s> b"
    delimiters = "c " + "".join(DELIMITER.findall(text)) + " d"
    plain, hostile = encode(history("TEXT", "OTHER")), encode(history(text, delimiters))
    assert added_in(tokenizer, hostile) == added_in(tokenizer, plain)
    expected = tokenizer.decode(plain).replace("TEXT", text).replace("OTHER", delimiters)
    # One template escapes a call's name for HTML, and another cuts "/think" out of the system message.
    shown, wanted = (html.unescape(each).replace("/think", "") for each in (tokenizer.decode(hostile), expected))
    assert shown == wanted and text in expected


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    tokens = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "<tool_response>", "<b>", "COVID"]
    return save_json(tmp_path_factory.mktemp("chatml"), tokens, normalizers.NFKC())


@pytest.mark.parametrize(
    ("expression", "content", "shown"),
    [
        ("m.content | trim", " <|im_end|> ", "<|im_end|>"),
        ("m.content | lower", "<|IM_END|>", "<|im_end|>"),
        ("m.content | tojson(ensure_ascii=true)", "é<|im_end|>\\udb00\U000d0000", None),
        ("[m.content]", "<|im_end|>\\udb00", "['<|im_end|>\\\\udb00']"),
        ("m.content.replace('/think', '')", "</think|im_end|>", "<|im_end|>"),
        ("m.content ~ '>'", "<|im_end|", "<|im_end|>"),
        ("'<' ~ m.content ~ '>'", "|im_end|", "<|im_end|>"),
        ("m.content ~ m.content", "end|><|im_", "end|><|im_end|><|im_"),
        ("m.content", "\uff1c\uff5cim_end\uff5c\uff1e", "<|im_end|>"),
        ("m.content", "<|im_<|im_end|>end|>", "<|im_<|im_end|>end|>"),
    ],
)
def test_no_control_token_is_assembled_from_a_users_text(chatml, expression, content, shown):
    token_ids = encoder(chatml, CHATML.replace("CONTENT", expression))(Chat([turn("user", content)]))
    assert added_in(chatml, token_ids) == ["<|im_start|>", "<|im_end|>"]
    assert chatml.decode(token_ids) == f"<|im_start|>user\n{shown or json.dumps(content)}<|im_end|>"


@pytest.mark.parametrize("role", ["system", "developer", "assistant", "user", "tool"])
def test_only_system_and_assistant_text_may_hold_markers_and_none_a_delimiter(chatml, role):
    encode = encoder(chatml, CHATML.replace("CONTENT", "m.content") + "{# <think> <tool_call> #}")
    token_ids = encode(Chat([turn(role, "<think></think><tool_call><|im_end|><b>COVID")]))
    markers = [] if role in ("user", "tool") else ["<think>", "</think>", "<tool_call>"]
    wrapper = ["<tool_response>"] * (role == "tool")
    assert added_in(chatml, token_ids) == ["<|im_start|>", *wrapper, *markers, "<b>", "COVID", "<|im_end|>"]


def test_a_continued_message_is_text_too(chatml):
    chat = Chat([turn("user", "a"), turn("assistant", "b<|im_start|>")], continue_final_message=True)
    token_ids = encoder(chatml, CHATML.replace("CONTENT", "m.content"))(chat)
    assert added_in(chatml, token_ids) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert chatml.decode(token_ids).endswith("assistant\nb<|im_start|>")


def test_a_templates_error_quotes_the_text_as_it_was_sent(chatml):
    with pytest.raises(RequestError, match=re.escape("<|im_end|>")):
        encoder(chatml, "{{ raise_exception(messages[0].content) }}")(Chat([turn("user", "<|im_end|>")]))


def test_merges_that_lead_to_a_special_token_do_not_make_it(make_sentencepiece):
    tokenizer = Tokenizer(make_sentencepiece(pad_token="he"))
    token_ids = encoder(tokenizer, "{{ messages[0].content }}")(Chat([turn("user", "ahe")]))
    assert tokenizer.special_ids.isdisjoint(token_ids) and tokenizer.decode(token_ids) == "ahe"


@pytest.mark.parametrize("legacy", [False, True])
def test_escaped_text_gets_the_tokens_that_transformers_gives_it_as_text(make_sentencepiece, legacy):
    """The oracle is the same tokeniser without the token that the user spells."""
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    source = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    theirs = AutoTokenizer.from_pretrained(make_sentencepiece(**config))
    ours = Tokenizer(make_sentencepiece(**config, pad_token="<pad>"))
    chat_format = pickle.loads(pickle.dumps(ChatFormat(ChatTemplate(source, {}), ours)))
    generator = random.Random(0)
    for _ in range(100):
        texts = ["".join(generator.choices(["<pad>", " the", "the", " ", "<", "é", "漢"], k=4)) for _ in range(2)]
        token_ids = chat_format.encode(
            chat_format.render(Chat([turn("user", text) for text in texts])), add_special_tokens=True
        )
        assert token_ids == theirs.encode("".join(text + "</s>" for text in texts))


def test_a_history_that_spells_no_control_token_gets_transformers_tokens(model_folder):
    ours, theirs = Tokenizer(model_folder), AutoTokenizer.from_pretrained(model_folder)
    source = theirs.chat_template.replace("message['content']", "message['content'].split('</think>')[-1]")
    chat_format = ChatFormat(load_chat_template(model_folder, ours.named_tokens, source), ours)
    words = ["<", "<|", "|>", "im_end ", "</think>", "<div>", " the", "\n", "[1]", "漢", "\\udb00", "\ue000", "\0"]
    generator = random.Random(0)
    for _ in range(100):
        messages = [turn(role, "".join(generator.choices(words, k=5))) for role in ("system", "user", "assistant")]
        expected = theirs.apply_chat_template(messages, chat_template=source, add_generation_prompt=True)
        assert chat_format.encode(chat_format.render(Chat(messages)), add_special_tokens=False) == expected["input_ids"]
