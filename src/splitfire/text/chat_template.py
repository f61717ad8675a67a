"""Finds a model's chat template, and renders chats with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitfire.errors import CheckpointError, ConfigError, RequestError
from splitfire.text.files import read_optional_json

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._named_tokens = named_tokens
        self._compiled: jinja2.Template | None = None

    def compile(self) -> "jinja2.Template":
        """Left until the first chat, since importing Jinja would delay every start."""
        if self._compiled is None:
            from splitfire.text.sandbox import compile_template

            self._compiled = compile_template(self._source)
        return self._compiled

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        turns = [{**message, "role": self._role(message["role"], index)} for index, message in enumerate(messages)]
        try:
            return self.compile().render(
                self._named_tokens,
                messages=turns,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template can raise anything on messages that it does not expect
            raise RequestError(f"the chat template failed on these messages: {error}", field="messages") from None

    def _role(self, role: str, index: int) -> str:
        if role == "developer" and not self._names(role):
            return "system"
        if role in _COMMON_ROLES or (role.isidentifier() and self._names(role)):
            return role
        field = f"messages[{index}].role"
        raise RequestError(f"{field} must be one of {', '.join(_COMMON_ROLES)}, not {role[:40]!r}", field=field)

    def _names(self, role: str) -> bool:
        return f"'{role}'" in self._source or f'"{role}"' in self._source


def load_chat_template(folder: Path, named_tokens: Mapping[str, str], override: str | None) -> ChatTemplate | None:
    """`override` is a file's path or a template. None if the model has no template, as base models do not."""
    if override is None:
        source = _model_source(folder)
        return None if source is None else ChatTemplate(source, named_tokens)
    try:
        is_inline = "{{" in override or "{%" in override
        template = ChatTemplate(override if is_inline else Path(override).read_text("utf-8"), named_tokens)
        template.compile()
    except OSError as error:
        raise ConfigError(f"--chat-template: cannot read {override}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"--chat-template is not a valid template: {error}") from None
    return template


def _model_source(folder: Path) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return path.read_text("utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise CheckpointError(f"{path} cannot be read: {error}") from None
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = read_optional_json(folder / name).get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        if isinstance(source, str):
            return source
    return None
