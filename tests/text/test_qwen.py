"""Qwen3.5 and its relatives: their published templates and their tokeniser's files, against `transformers`."""

import json
import os
import shutil
from functools import cache

import pytest
import tokenizers
from llguidance import LLMatcher
from tokenizers import models, pre_tokenizers, trainers
from transformers import AutoTokenizer, Qwen2Tokenizer

from splitfire.chat.chat_format import Chat, ChatFormat
from splitfire.chat.template import ChatTemplate
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.grammar.tokenizer import grammar_tokenizer
from splitfire.services.gateway.prompt_tokenizer import PromptTokenizer
from splitfire.tokenizer.detokenizer import Detokenizer
from splitfire.tokenizer.generation_config import read_generation_config
from splitfire.tokenizer.tokenizer import Tokenizer
from support.pinned import PUBLISHED
from support.qwen_chats import (
    ANSWER,
    ARGUMENTS,
    CALLING,
    FUNCTION,
    LOOP,
    MARKERS,
    QUESTION,
    RESULTS,
    needs_templates,
    template_of,
)
from support.tool_samples import parse

pytestmark = needs_templates

# Each with its format of calls, and whether it thinks unless it is told not to.
MODELS = {
    "Qwen3.5-27B": ("qwen3_coder", True),
    "Qwen3.5-0.8B": ("qwen3_coder", False),
    "Qwen3.6-27B": ("qwen3_coder", True),
    "Qwen3-Coder": ("qwen3_coder", False),
    "Qwen3-Next-Instruct": ("hermes", False),
    "Qwen3-Next-Thinking": ("hermes", True),
}
SWITCHES = ({}, {"enable_thinking": True}, {"enable_thinking": False}, {"preserve_thinking": True})
TOOLS = [Tool(**FUNCTION)]
DEFINITIONS = [{"type": "function", "function": FUNCTION}]
HINDI = "नमस्ते दुनिया"
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small tokeniser as Qwen2Tokenizer saves Qwen3.5's, beside the published config and no generation_config."""
    folder, backend = tmp_path_factory.mktemp("qwen"), tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([*HINDI.split(), "\n\n", ">\n", "assistant", "parameter", "function", " rain"], trainer)
    model = json.loads(backend.to_str())["model"]
    saved = Qwen2Tokenizer(model["vocab"], list(map(tuple, model["merges"])), eos_token="<|im_end|>", unk_token=None)
    saved.add_tokens(["<|im_start|>"], special_tokens=True)
    saved.add_tokens(list(MARKERS))
    saved.save_pretrained(folder)
    shutil.copyfile(PUBLISHED / "Qwen--Qwen3.5-27B/config.json", folder / "config.json")
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def theirs(folder):
    return AutoTokenizer.from_pretrained(folder)


@cache
class Model:
    def __init__(self, name, ours, theirs):
        self.source, self.tokenizer, self._theirs = template_of(name), ours, theirs
        self.format = ChatFormat(ChatTemplate(self.source, ours.named_tokens), ours)

    def prompt(self, chat):
        return self.format.encode(self.format.render(chat), add_special_tokens=False)

    def expected(self, messages, **options):
        return self._theirs.apply_chat_template(messages, chat_template=self.source, return_dict=False, **options)

    def completion(self, chat, message):
        """Returns the tokens that the model was trained to write for this message."""
        options = {"tools": DEFINITIONS, "tokenize": False, **chat.template_variables}
        prompt = self.expected(chat.messages, add_generation_prompt=True, **options)
        whole = self.expected([*chat.messages, message], **options)
        assert whole.startswith(prompt)
        return self.tokenizer.encode(whole.removeprefix(prompt).removesuffix("<|im_end|>\n"))


@pytest.fixture
def model(name, ours, theirs):
    return Model(name, ours, theirs)


def test_a_tokeniser_that_was_saved_with_qwen2s_pattern_keeps_words_whole(folder, ours, theirs):
    assert ours.encode(HINDI) == theirs.encode(HINDI) != Qwen2Tokenizer.from_pretrained(folder).encode(HINDI)


def test_both_end_tokens_count_without_a_generation_config(folder, ours):
    assert read_generation_config(folder, ours.eos_id).end_token_ids == {248044, ours.added_ids["<|im_end|>"]}


@each_model
def test_prompts_are_the_tokens_of_transformers(name, model):
    assert model.format.format.name == MODELS[name][0]
    inline = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    for messages in ([QUESTION], LOOP, [*LOOP, ANSWER, QUESTION], [QUESTION, inline, QUESTION]):
        for variables in SWITCHES:
            for tools, definitions in ((TOOLS, DEFINITIONS), ((), None)):
                expected = model.expected(messages, tools=definitions, add_generation_prompt=True, **variables)
                assert model.prompt(Chat(messages, tool_use=ToolUse(tools), template_variables=variables)) == expected


@each_model
def test_a_final_message_is_continued_as_in_transformers(model):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    prompt = model.prompt(Chat(messages, continue_final_message=True))
    assert prompt == model.expected(messages, continue_final_message=True)


@pytest.mark.parametrize("name", ["Qwen3.5-27B"])
def test_further_system_messages_are_shown_though_the_template_refuses_them(model):
    def said(role, content):
        return {"role": role, "content": content}

    sent = [said("system", "A"), said("developer", "B"), QUESTION, ANSWER, said("system", "C"), QUESTION]
    shown = [said("system", "A\n\nB"), QUESTION, ANSWER, said("user", "C"), QUESTION]
    assert model.prompt(Chat(sent)) == model.expected(shown, add_generation_prompt=True)


@each_model
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_what_the_template_writes_is_parsed_back_and_allowed_by_the_grammar(name, model, choice):
    switchable = "enable_thinking" in model.source
    tokenizer = model.tokenizer
    vocabulary = grammar_tokenizer(tokenizer, max(tokenizer.added_ids.values()) + 1, [tokenizer.eos_id])
    for variables in SWITCHES[:3]:
        thinks = variables.get("enable_thinking", MODELS[name][1]) if switchable else MODELS[name][1]
        message = CALLING | {"reasoning_content": "Two places." * thinks, "content": "I will." * (choice == "auto")}
        use = ToolUse([Tool(**FUNCTION, strict=choice == "auto")], choice)
        chat = Chat([QUESTION], tool_use=use, template_variables=variables)
        output, token_ids = model.format.output_format(chat, model.prompt(chat)), model.completion(chat, message)
        reasoning, text, calls = parse(output.new_parser(), map(Detokenizer(tokenizer).push, token_ids))
        assert (reasoning, text) == (message["reasoning_content"], message["content"])
        assert calls == [("weather", arguments) for arguments in ARGUMENTS]
        matcher = LLMatcher(vocabulary, output.constrain(None).grammar, log_level=0)
        assert matcher.consume_tokens(token_ids) and matcher.is_accepting(), matcher.get_error()


@each_model
@pytest.mark.parametrize("variables", SWITCHES)
def test_turn_ends_are_where_the_later_prompts_stop_matching(model, variables):
    def prompt(messages):
        return model.prompt(Chat(messages, tool_use=ToolUse(TOOLS), template_variables=variables))

    forgetful = {key: value for key, value in CALLING.items() if key != "reasoning_content"}
    for messages in (LOOP[:2], LOOP):
        turn, prompt_ids = Chat(messages, template_variables=variables).last_turn(), prompt(messages)
        ends = PromptTokenizer(model.tokenizer, model.format).turn_ends(turn, prompt_ids)
        next_turn, next_step = (
            len(os.path.commonprefix([prompt_ids, prompt([*messages, *more])]))  # noqa: RUF071
            for more in ([ANSWER, QUESTION], [forgetful, *RESULTS])
        )
        assert next_turn - 2 <= min(ends) <= next_turn
        assert next_step - 6 <= max(ends) <= next_step
