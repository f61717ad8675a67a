"""The Jinja environment that chat templates are written for. A template is untrusted code."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.visitor

from splitfire.tokenizer.spellings import unescape_breaks


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it so

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _LocalList(list[Any]):
    """A list that a template has made as `[]`. It may change this, as Kimi K2's does, though never its inputs."""


class _LocalLists(jinja2.visitor.NodeTransformer):
    def visit_List(self, node: jinja2.nodes.List) -> jinja2.nodes.Node:
        if node.items:
            return self.generic_visit(node)
        return jinja2.nodes.Filter(node, "local_list", [], [], None, None, lineno=node.lineno)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, _LocalList) and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Implements the `tojson` filter. Jinja's own sorts keys and escapes HTML, which no model was trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return unescape_breaks(text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def compile_template(source: str) -> jinja2.Template:
    """Raises ValueError, naming the line, if the syntax is wrong."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    # A filter that takes the context is never folded into a constant, which all renderings would share.
    environment.filters["local_list"] = jinja2.pass_context(lambda _, items: _LocalList(items))
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        return environment.from_string(_LocalLists().visit(environment.parse(source)).set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None
