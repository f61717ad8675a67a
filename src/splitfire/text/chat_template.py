"""Finds a model's chat template, and renders chats with it."""

import codecs
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import structlog

from splitfire.errors import Code, ConfigError, RequestError
from splitfire.text.files import TOKENIZER_CONFIG, read_optional_json
from splitfire.text.sandbox import compile_template

log = structlog.get_logger()

Message = Mapping[str, Any]

_COMMON_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
# The last two are arguments in `transformers`, which a client could think that it had set.
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "chat_template", "continue_final_message")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """Raises ValueError if a source is no template. Some models have a second one, for chats with tools."""
        self.source = source.lstrip("\ufeff")
        if not self.source.strip():
            raise ValueError("it is empty")
        if "\0" in self.source:
            raise ValueError("it is not UTF-8 text")
        self._named_tokens = named_tokens
        self._compiled = compile_template(self.source)
        self._reserved = {*_OWN_VARIABLES, *named_tokens, *self._compiled.globals}
        self.for_tools: ChatTemplate = ChatTemplate(tool_source, named_tokens) if tool_source else self

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if taken := self._reserved.intersection(variables or ()):
            raise RequestError(f"chat_template_kwargs must not set {min(taken)}", field="chat_template_kwargs")
        turns = [{**message, "role": self._role(message["role"], index)} for index, message in enumerate(messages)]
        try:
            return self._compiled.render(
                {"documents": None, **(variables or {}), **self._named_tokens},
                messages=turns,
                add_generation_prompt=add_generation_prompt,
                tools=tools or None,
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
        return f"'{role}'" in self.source or f'"{role}"' in self.source


class BrokenTemplate:
    """A model's own template that cannot be used. The model still completes prompts."""

    def __init__(self, cause: str) -> None:
        self.fault = f"the model's chat template is not valid ({cause}): start the server with --chat-template"

    def render(self, messages: Sequence[Message]) -> NoReturn:
        raise RequestError(self.fault, Code.INTERNAL)


def load_chat_template(
    folder: Path, named_tokens: Mapping[str, str], override: str | None
) -> ChatTemplate | BrokenTemplate | None:
    """`override` is a file's path or a template. None if the model has no template, as base models do not."""
    if override is None:
        try:
            source = _model_source(folder, "chat_template.jinja", "default")
            tool_source = _model_source(folder, "additional_chat_templates/tool_use.jinja", "tool_use")
            return None if source is None else ChatTemplate(source, named_tokens, tool_source)
        except (OSError, ValueError) as error:
            broken = BrokenTemplate(str(error))
            log.warning("chats will fail", cause=broken.fault)
            return broken
    try:
        is_inline = "{{" in override or "{%" in override or not override.strip()
        return ChatTemplate(override if is_inline else _read(Path(override)), named_tokens)
    except OSError as error:
        raise ConfigError(f"--chat-template: cannot read {override}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"--chat-template is not a valid template: {error}") from None


def _read(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def _model_source(folder: Path, own_file: str, name_in_list: str) -> str | None:
    path = folder / own_file
    if path.exists():
        return _read(path)
    for name in (TOKENIZER_CONFIG, "chat_template.json"):
        source = read_optional_json(folder / name).get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get(name_in_list)
        elif name_in_list != "default":
            continue
        if isinstance(source, str):
            return source
    return None
