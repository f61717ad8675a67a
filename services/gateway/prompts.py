"""From any kind of prompt to token ids, without holding up the streams that share the event loop."""

import asyncio
from collections.abc import Sequence

from splitfire.errors import ContextExceeded
from splitfire.services.gateway.request import Limits, Prompt, Text, Tokens
from splitfire.services.gateway.sampling import check_token_ids
from splitfire.text.dialect import Chat, Dialect
from splitfire.text.tokenizer import Tokenizer

# A text with more characters than this for each token allowed is refused on its size alone.
_MAX_CHARS_PER_TOKEN = 128
# Up to this size, the work takes about as long as handing it to a thread would.
_INLINE_CHARS = 1024


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect

    async def encode(self, prompts: Sequence[Prompt], limits: Limits, spare_tokens: int = 0) -> list[list[int]]:
        """Each prompt must leave `spare_tokens` of the context free."""

        def work() -> list[list[int]]:
            return [self._encode(prompt, limits, spare_tokens) for prompt in prompts]

        if len(prompts) == 1 and isinstance(prompts[0], Text) and len(prompts[0].text) <= _INLINE_CHARS:
            return work()
        return await asyncio.to_thread(work)

    def _encode(self, prompt: Prompt, limits: Limits, spare_tokens: int) -> list[int]:
        field = field_of(prompt)
        max_tokens = limits.context_tokens - spare_tokens
        token_ids = prompt.token_ids if isinstance(prompt, Tokens) else self._tokenize(prompt, max_tokens)
        if token_ids is None or len(token_ids) > max_tokens:
            size = "far too many" if token_ids is None else len(token_ids)
            raise ContextExceeded(
                f"{field} has {size} tokens, but {limits.context_source} is {limits.context_tokens} tokens"
                + (", the reply included" if spare_tokens else ""),
                field,
                None if token_ids is None else len(token_ids),
                max_tokens,
            )
        checked = list(token_ids)
        # Text too: a tokeniser may have added tokens that the model lacks.
        check_token_ids(field, checked, limits.vocab_size)
        return checked

    def _tokenize(self, prompt: Text | Chat, max_tokens: int) -> list[int] | None:
        """None if the prompt is far over the limit."""
        max_chars = max_tokens * _MAX_CHARS_PER_TOKEN
        if isinstance(prompt, Text):
            if len(prompt.text) > max_chars:
                return None
            text, add_special_tokens = prompt.text, prompt.add_special_tokens is not False
        else:
            if sum(len(message["content"]) for message in prompt.messages) > max_chars:
                return None
            text, add_special_tokens = self._dialect.render(prompt), prompt.add_special_tokens is True
        return self._tokenizer.encode_within(text, max_tokens, add_special_tokens=add_special_tokens)


def field_of(prompt: Prompt) -> str:
    if isinstance(prompt, Tokens):
        return prompt.field
    return "prompt" if isinstance(prompt, Text) else prompt.messages_field
