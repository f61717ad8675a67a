"""Encodes prompts without holding up the streams that share the event loop, or any smaller prompt."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from splitfire.chat.chat_format import Chat, ChatFormat, nested_too_deeply
from splitfire.errors import Code, RequestError
from splitfire.images.preprocessor import Layout
from splitfire.services.gateway.child import Child
from splitfire.services.gateway.child_process import lower_priority
from splitfire.services.gateway.params import Limits, Prompt, Text, Tokens
from splitfire.services.gateway.prompt_tokenizer import ImagePlace, PromptTokenizer, check_length, work_size
from splitfire.services.gateway.work_queue import WorkQueue
from splitfire.tokenizer.tokenizer import Tokenizer

T = TypeVar("T")

# Up to these sizes, the work takes about as long as handing it to a thread would.
_INLINE_CHARS, _INLINE_CHAT_BYTES = 1024, 256
# Up to this size, a prompt has a thread that no larger one uses.
_SMALL_BYTES = 1 << 14
# Up to this size, the work takes about a tenth of a second at most, so it need not be stopped, and stays in a thread.
_MEDIUM_BYTES = 1 << 16


class PromptEncoder:
    """Encodes prompts in one of two threads or, if they are large, in a child process that a cancellation kills."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = PromptTokenizer(tokenizer, chat_format)
        self._small = WorkQueue("small-prompts", batch_bytes=_SMALL_BYTES)
        self._medium = WorkQueue("medium-prompts", _lower_thread_priority)
        self._child = Child("tokenizer", self._tokenizer)

    async def encode(self, prompts: Sequence[Prompt], limits: Limits, spare_tokens: int = 0) -> list[list[int]]:
        """Each prompt must leave `spare_tokens` of the context free."""
        size = 0
        for prompt in prompts:
            check_length(prompt, chars := _content_chars(prompt), limits, spare_tokens)
            size += max(chars, work_size(prompt, _MEDIUM_BYTES - size))
        if len(prompts) == 1 and _is_tiny(prompts[0], size):
            return self._tokenizer.encode(prompts, limits, spare_tokens)
        # Token ids are only checked, which is less work than sending them to the child.
        if size <= _MEDIUM_BYTES or all(isinstance(prompt, Tokens) for prompt in prompts):
            return await self._in_thread(size, self._tokenizer.encode, prompts, limits, spare_tokens)
        encoded: list[list[int]] = await self._in_child(size, "encode", [*map(_plain, prompts)], limits, spare_tokens)
        return encoded

    async def encode_with_images(
        self, chat: Chat, layouts: Sequence[Layout], limits: Limits, spare_tokens: int
    ) -> tuple[list[int], list[ImagePlace]]:
        """Returns the token ids of a chat whose images have these layouts, and where each image stands in them."""
        check_length(chat, chars := _content_chars(chat), limits, spare_tokens)
        size = max(chars, work_size(chat, _MEDIUM_BYTES)) + sum(len(layout.text) for layout in layouts)
        arguments = _plain(chat), [source.path for source in chat.images], layouts, limits, spare_tokens
        if size <= _MEDIUM_BYTES:
            return await self._in_thread(size, self._tokenizer.encode_with_images, *arguments)
        token_ids, places = await self._in_child(size, "encode_with_images", *arguments)
        return token_ids, places

    async def turn_ends(self, chat: Chat, prompt_ids: list[int], layouts: Sequence[Layout] = ()) -> list[int]:
        """Returns the token counts up to which the conversation's later prompts will match this one."""
        turn = chat.last_turn()
        if (size := work_size(turn, _MEDIUM_BYTES)) <= _MEDIUM_BYTES:
            return await self._in_thread(size, self._tokenizer.turn_ends, turn, prompt_ids, layouts)
        return list(await self._in_child(size, "turn_ends", turn, prompt_ids, layouts))

    async def call(self, size: int, work: Callable[..., T], *arguments: object) -> T:
        """Returns `work(tokenizer, *arguments)`, for texts of `size` characters. All of it must be fit to pickle."""
        if size <= _INLINE_CHARS:
            return self._tokenizer.call(work, *arguments)
        if size <= _MEDIUM_BYTES:
            return await self._in_thread(size, self._tokenizer.call, work, *arguments)
        result: T = await self._in_child(size, "call", work, *arguments)
        return result

    async def decode(self, token_ids: list[int], skips_special: bool = False) -> str:
        if (size := len(token_ids)) > _MEDIUM_BYTES:
            return str(await self._in_child(size, "decode", token_ids, skips_special))
        return await self._in_thread(size, self._tokenizer.decode, token_ids, skips_special)

    def close(self) -> None:
        self._child.close()

    async def _in_thread(self, size: int, work: Callable[..., T], *arguments: object) -> T:
        queue = self._small if size <= _SMALL_BYTES else self._medium if size <= _MEDIUM_BYTES else self._child.queue
        async with queue.turn(size):
            return await queue.run(work, *arguments)

    async def _in_child(self, size: int, method: str, *arguments: object) -> Any:
        try:
            async with self._child.queue.turn(size):
                return await self._child.call(method, *arguments)
        except RecursionError:
            raise nested_too_deeply() from None
        except ChildProcessError:
            raise RequestError("the prompt could not be tokenised: try again", Code.UNAVAILABLE) from None


def _lower_thread_priority() -> None:
    if sys.platform == "linux":
        lower_priority(threading.get_native_id())


def _is_tiny(prompt: Prompt, size: int) -> bool:
    if isinstance(prompt, Chat):  # a caller's variables could make a template loop
        return size <= _INLINE_CHAT_BYTES and not (prompt.template_variables or prompt.tool_use.tools)
    return isinstance(prompt, Text) and len(prompt.text) <= _INLINE_CHARS


def _content_chars(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message["content"]) for message in prompt.messages)
    return len(prompt.text) if isinstance(prompt, Text) else 0


def _plain(prompt: Prompt) -> Prompt:
    """Returns the prompt with no protobuf container in it, since those cannot be pickled, and with no file."""
    if not isinstance(prompt, Chat):
        return prompt
    only = None if prompt.tool_use.only is None else list(prompt.tool_use.only)
    return replace(prompt, tool_use=replace(prompt.tool_use, only=only), images=())
