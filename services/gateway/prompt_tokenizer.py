"""Turns any kind of prompt into token ids, within stated limits. Its calls block: `prompts.py` decides where."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from splitfire.chat.chat_format import Chat, ChatFormat
from splitfire.chat.images import marked_images, replace_marks
from splitfire.errors import ContextExceeded, RequestError
from splitfire.images.preprocessor import Layout
from splitfire.services.gateway.params import Limits, Prompt, Text, Tokens
from splitfire.services.gateway.sampling import check_token_ids
from splitfire.tokenizer.spellings import BREAK
from splitfire.tokenizer.tokenizer import Tokenizer, utf8_size

T = TypeVar("T")

# One request's prompts may add up to this many tokens or to the context, whichever is more.
MIN_REQUEST_TOKENS = 1 << 22
# A prompt that is only counted, or will be truncated, may have this many tokens whatever the context.
_MIN_UNCUT_TOKENS = 1 << 17
# A text with more characters than this for each token allowed is refused on its length alone.
_MAX_CHARS_PER_TOKEN = 128
# The same for a text of over `_LONG_CHARS`, since tokenising takes about 75 bytes a character. Prose has about 4.
_MAX_LONG_CHARS_PER_TOKEN = 16
_LONG_CHARS = 1 << 21
# A chat may be this many times a long text's size, as templates leave out parts, such as earlier reasoning.
_CHAT_FACTOR = 2
# Rendering one JSON value takes about as long as tokenising this many bytes.
_VALUE_SIZE = 16
_INDENT = 4  # some templates indent JSON, so a deep value is a long one
_TOKEN_IDS_PER_BYTE = 8

ImagePlace = tuple[int, int, int]  # an image's index in its chat, and the start and the end of its span


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._chat_format = chat_format
        self._image_token = chat_format.image_tokens[1] if chat_format.image_tokens else ""

    def encode(self, prompts: Sequence[Prompt], limits: Limits, spare_tokens: int) -> list[list[int]]:
        encoded, total, limit = [], 0, max(MIN_REQUEST_TOKENS, limits.context_tokens)
        for prompt in prompts:
            encoded.append(self._encode(prompt, limits, spare_tokens))
            if (total := total + len(encoded[-1])) > limit:
                field = field_of(prompt)
                raise RequestError(f"{field} has {total} tokens or more in all, but the limit is {limit}", field=field)
        return encoded

    def encode_with_images(
        self, chat: Chat, paths: Sequence[str], layouts: Sequence[Layout], limits: Limits, spare_tokens: int
    ) -> tuple[list[int], list[ImagePlace]]:
        """Encodes a chat with images, whose `paths` are for errors. Each tile is one token until after tokenising."""
        text = self._render(chat, limits, spare_tokens)
        order = marked_images(text)
        for at in sorted(set(range(len(paths))).difference(order)):
            raise RequestError(f"the chat template leaves out the image in {paths[at]}", field=paths[at])
        short_ids = self._tokenize(chat, replace_marks(text, [each.text for each in layouts]), limits, spare_tokens)
        image_id = self._tokenizer.added_ids[self._image_token]
        tiles = deque(index for index, token_id in enumerate(short_ids) if token_id == image_id)
        if len(tiles) != sum(layouts[at].shape[0] for at in order):
            raise RequestError(f"the chat template writes {self._image_token} where there is no image")
        token_ids: list[int] = []
        places, copied = [], 0
        for at in order:
            start = len(token_ids) + tiles[0] - copied
            for _ in range(layouts[at].shape[0]):
                token_ids += short_ids[copied : (copied := tiles.popleft() + 1)]
                token_ids += [image_id] * (layouts[at].tile_tokens - 1)
            places.append((at, start, len(token_ids)))
        return self._checked(chat, token_ids + short_ids[copied:], limits, spare_tokens), places

    def decode(self, token_ids: Sequence[int], skips_special: bool) -> str:
        if skips_special:
            token_ids = [token_id for token_id in token_ids if token_id not in self._tokenizer.special_ids]
        return self._tokenizer.decode(token_ids)

    def call(self, work: Callable[..., T], *arguments: object) -> T:
        return work(self._tokenizer, *arguments)

    def turn_ends(self, turn: Chat, prompt_ids: Sequence[int], layouts: Sequence[Layout] = ()) -> list[int]:
        """Returns how many of a prompt's tokens its conversation's later prompts keep. `turn` is its last turn."""
        ends = []
        images = [each.text.replace(self._image_token, self._image_token * each.tile_tokens) for each in layouts]
        for tail in self._chat_format.rewritten_tails(turn):
            kept, tail_bytes = len(prompt_ids), utf8_size(replace_marks(tail, images))
            while kept and tail_bytes > 0:
                kept -= 1
                tail_bytes -= len(self._tokenizer.pieces[prompt_ids[kept]])
            ends.append(max(kept - 1, 0))  # the last token may merge with the text that will follow it
        return ends

    def _encode(self, prompt: Prompt, limits: Limits, spare_tokens: int) -> list[int]:
        if isinstance(prompt, Tokens):
            return self._checked(prompt, prompt.token_ids, limits, spare_tokens)
        text = prompt.text if isinstance(prompt, Text) else self._render(prompt, limits, spare_tokens)
        return self._checked(prompt, self._tokenize(prompt, text, limits, spare_tokens), limits, spare_tokens)

    def _checked(self, prompt: Prompt, token_ids: Sequence[int], limits: Limits, spare_tokens: int) -> list[int]:
        if len(token_ids) > limits.context_tokens - spare_tokens:
            raise _too_long(prompt, f"{len(token_ids)} tokens", limits, spare_tokens, len(token_ids))
        checked = list(token_ids)
        # Text too: a tokeniser may have added tokens that the model lacks.
        check_token_ids(field_of(prompt), checked, limits.vocab_size)
        return checked

    def _render(self, chat: Chat, limits: Limits, spare_tokens: int) -> str:
        if work_size(chat, limit := _CHAT_FACTOR * _max_long_chars(limits)) > limit:
            raise _too_long(chat, f"over {limit} bytes with its tools and calls", limits, spare_tokens)
        return self._chat_format.render(chat)

    def _tokenize(self, prompt: Text | Chat, text: str, limits: Limits, spare_tokens: int) -> list[int]:
        check_length(prompt, len(text) - text.count(BREAK), limits, spare_tokens)
        if self._tokenizer.is_far_over(text, limits.context_tokens):
            raise _too_long(prompt, "far too many tokens", limits, spare_tokens)
        if isinstance(prompt, Text):
            return self._tokenizer.encode(text, add_special_tokens=prompt.add_special_tokens is not False)
        return self._chat_format.encode(text, add_special_tokens=prompt.add_special_tokens is True)


def uncut_limits(limits: Limits) -> Limits:
    """Returns the limits on a prompt that need not fit the context."""
    max_tokens = max(limits.context_tokens, _MIN_UNCUT_TOKENS)
    return replace(limits, context_tokens=max_tokens, context_source="the limit for this call")


def field_of(prompt: Prompt) -> str:
    if isinstance(prompt, Tokens):
        return prompt.field
    return "prompt" if isinstance(prompt, Text) else prompt.messages_field


def check_length(prompt: Prompt, chars: int, limits: Limits, spare_tokens: int) -> None:
    """Refuses a prompt whose text has too many characters to be worth tokenising."""
    if chars > (limit := min(limits.context_tokens * _MAX_CHARS_PER_TOKEN, _max_long_chars(limits))):
        raise _too_long(prompt, f"over {limit} characters", limits, spare_tokens)


def work_size(prompt: Prompt, enough: int) -> int:
    """Estimates the work of encoding a prompt, in bytes of text. It stops counting once that is over `enough`."""
    if isinstance(prompt, Tokens):
        return len(prompt.token_ids) // _TOKEN_IDS_PER_BYTE
    if isinstance(prompt, Text):
        return _json_size([prompt.text], enough)
    tools = [[tool.description, tool.parameters] for tool in prompt.tool_use.tools]
    return _json_size([list(prompt.messages), tools, prompt.template_variables], enough)


def _json_size(values: list[Any], enough: int) -> int:
    size = depth = 0
    while values:
        depth += 1
        inner: list[Any] = []
        for value in values:
            if isinstance(value, str):
                size += len(value) if len(value) > enough else utf8_size(value)
            elif isinstance(value, dict | list):
                size += len(value) * max(_VALUE_SIZE, _INDENT * depth)
                if size <= enough:
                    inner += [*value, *value.values()] if isinstance(value, dict) else value
            if size > enough:
                return size
        values = inner
    return size


def _max_long_chars(limits: Limits) -> int:
    return max(_LONG_CHARS, limits.context_tokens * _MAX_LONG_CHARS_PER_TOKEN)


def _too_long(prompt: Prompt, size: str, limits: Limits, spare: int, tokens: int | None = None) -> ContextExceeded:
    field = field_of(prompt)
    message = f"{field} has {size}, but {limits.context_source} is {limits.context_tokens} tokens"
    message += ", the completion included" if spare else ""
    return ContextExceeded(message, field, tokens, limits.context_tokens, spare)
