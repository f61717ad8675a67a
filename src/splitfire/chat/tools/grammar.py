"""Grammars that hold a completion to calls in the model's own format, and that leave its reasoning free."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any

from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import Schema, Tool, ToolUse
from splitfire.chat.tools.formats import KEY_CHARS, Format, Slot
from splitfire.chat.tools.values import PlainString, plain_string, properties, resolve
from splitfire.errors import RequestError
from splitfire.grammar.constraints import MAX_GRAMMAR_BYTES, Constraint, literal, not_enforceable
from splitfire.grammar.schemas import map_schemas

_ANY = "/(?s:.*)/"
_FIELD = "tools"
_END_OF_PARAMETER = literal("\n</parameter>\n")
# For a tool that is not strict, in a completion that is constrained for another reason.
_LOOSE: Schema = {"type": "object"}
# These tie parameters to each other, and the formats that are not JSON are constrained one parameter at a time.
_JOINT_KEYWORDS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames"),
}


class Symbol(str):
    """A piece of grammar, where a plain string is text to be matched."""


def constrain_output(
    content: Constraint | None,
    reasoning: Reasoning | None,
    format: Format,
    use: ToolUse,
    special_ids: Mapping[str, int],
    new_rules: "Callable[[Format, Mapping[str, int], Sequence[Format]], Rules]",
) -> Constraint | None:
    """Returns the constraint on a whole completion: its reasoning, its text and its calls.

    `content` is what the client asked of the text. `special_ids` has the markers that are special tokens.
    """
    holds_calls = use.needs_grammar() or (content is not None and bool(use.allowed()))
    if not holds_calls and (content is None or reasoning is None):
        return content
    try:
        return _constrain(content, reasoning, new_rules(format, special_ids, format.variants), use, calls=holds_calls)
    except RequestError:
        if not format.variants:
            raise
    # The variants may have made the grammar too large, or be unable to write a parameter.
    return _constrain(content, reasoning, new_rules(format, special_ids, ()), use, calls=holds_calls)


def _constrain(
    content: Constraint | None, reasoning: Reasoning | None, rules: "Rules", use: ToolUse, *, calls: bool
) -> Constraint:
    answers = []
    if calls:
        free_text = use.choice == "auto" and content is None
        try:
            answers = rules.calls(use, rules.free_text(reasoning) if free_text else None)
        except RecursionError:
            raise RequestError("a schema in tools is nested too deeply", field=_FIELD) from None
    if content and use.choice != "required":
        answers.append(rules.answer(content))
        rules.unenforced.update(content.unenforced)
    start = f"start: {rules.reasoning_block(reasoning) if reasoning else ''} ({' | '.join(answers)})"
    fields = [_FIELD] * calls + ([content.field] if content and use.choice != "required" else [])
    whole = Constraint.lark("\n".join([start, *rules.lines]), " or ".join(fields))
    return replace(whole, unenforced=tuple(sorted(rules.unenforced)))


class Rules:
    def __init__(self, format: Format, special_ids: Mapping[str, int], variants: Sequence[Format]) -> None:
        """Collects a grammar's rules. A model that may choose between text and calls may also use `variants`."""
        self._variants = variants
        self._arguments: dict[tuple[Slot, str], str] = {}  # each slot's rule by tool, which the variants share
        self.lines: list[str] = []
        self.unenforced: set[str] = set()
        self._chars = 0
        self._format = format
        self._special_ids = special_ids

    def add(self, expression: str, *, terminal: bool = False) -> Symbol:
        self._chars += len(expression)
        if self._chars > MAX_GRAMMAR_BYTES:  # early, since a schema may be copied for each of its properties
            raise RequestError(
                f"the completion's grammar is too large: the limit is {MAX_GRAMMAR_BYTES >> 10} KiB", field=_FIELD
            )
        name = f"{'T' if terminal else 'r'}{len(self.lines)}"
        self.lines.append(f"{name}: {expression}")
        return Symbol(name)

    def reasoning_block(self, reasoning: Reasoning) -> str:
        text = self.add(without(reasoning.closings), terminal=True)
        block = f"({' | '.join(self._text_then(text, each) for each in reasoning.closings)})" + r" /\n{1,2}/?"
        starts = product(dict.fromkeys(("", reasoning.lead)), reasoning.openings)
        openings = " | ".join(self._sequence([*start, reasoning.label]) for start in starts)
        return block if reasoning.opened else f"(({openings}) {block})?"

    def answer(self, content: Constraint) -> str:
        """Returns the way to answer with the text that the client asked for."""
        return self.add(content.expression)

    def free_text(self, reasoning: Reasoning | None) -> Symbol:
        """Returns the terminal for text in which the completion's parser would find no call, and no reasoning."""
        starts = (*self._format.bare_starts, *(reasoning.openings if reasoning and not reasoning.opened else ()))
        others = "".join(rf" & ~(/\s*/ {literal(start)} {_ANY})" for start in starts if start)
        return self.add(without(self._format.all_markers) + others, terminal=True)

    def calls(self, use: ToolUse, text: Symbol | None) -> list[str]:
        """Lists the ways to answer. With `text`, that may stand before the calls or in their place."""
        formats = (self._format, *(self._variants if text else ()))
        schemas = self._schemas(use, formats)
        answers: list[str] = [text] if text else []
        for format in formats:
            call = self._call(format, schemas)
            more = f"({self._sequence([*format.between, call])})*" if use.parallel else ""
            run = self.add(self._sequence([*format.opening, call, Symbol(more), *format.closing]))
            leads = [self._text_then(text, marker) if text else self._sequence([marker]) for marker in format.markers]
            if format.text_opening:
                leads.append(f"{self._sequence([format.text_opening])} {leads[0]}")
            answers += [*(f"{lead} {run}" for lead in leads), *[run] * bool(format.bare_start)]
        return answers

    def _schemas(self, use: ToolUse, formats: Sequence[Format]) -> dict[str, Schema]:
        """Returns the schema that each tool's calls are held to, and notes what that leaves unenforced."""
        for tool in filter(use.constrains, use.allowed()):
            self._note_unenforced(tool, formats)
        return {tool.name: _closed(tool) if use.constrains(tool) else _LOOSE for tool in use.allowed()}

    def _note_unenforced(self, tool: Tool, formats: Sequence[Format]) -> None:
        """Adds to `unenforced` what the tool's calls may violate. For a strict tool, that is an error."""
        keywords = set(Constraint.json_schema(tool.schema, _FIELD).unenforced)
        if any(format.arguments in KEY_CHARS for format in formats):
            keywords |= _JOINT_KEYWORDS & resolve(tool.schema, tool.schema).keys()
        if keywords and tool.strict:
            raise not_enforceable(_FIELD, keywords, f"in tools, {tool.name}")
        self.unenforced |= keywords

    def _call(self, format: Format, schemas: Mapping[str, Schema]) -> Symbol:
        slot, known, options = format.arguments, self._arguments, []
        for name in [""] if slot is Slot.OBJECT else schemas:
            if (slot, name) not in known:
                known[slot, name] = self._arguments_of(slot, name, schemas[name]) if name else self._objects(schemas)
            slots = {Slot.NAME: name, Slot.NUMBER: Symbol("/[0-9]{1,6}/"), Slot.CALL_ID: "", slot: known[slot, name]}
            options.append(self._sequence(slots[part] if isinstance(part, Slot) else part for part in format.call))
        return self.add(" | ".join(options))

    def _objects(self, schemas: Mapping[str, Schema]) -> Symbol:
        key = self._format.arguments_key
        options = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, key: {"$ref": f"#/$defs/{name}"}},
                "required": ["name", key],
                "additionalProperties": False,
            }
            for name in schemas
        ]
        definitions = {name: _moved(schema, schema, name) for name, schema in schemas.items()}
        return self._json({"anyOf": options, "$defs": definitions})

    def _arguments_of(self, slot: Slot, name: str, schema: Schema) -> Symbol:
        if slot is Slot.JSON:
            return self._json(schema)
        if slot is Slot.XML:
            return Symbol(f'{self._parameters(slot, name, schema, "")} "</function>"')
        return Symbol(f'"(" {self._parameters(slot, name, schema, ", ")} ")"')

    def _parameters(self, slot: Slot, name: str, root: Schema, separator: str) -> str:
        """Returns the rule for a call's parameters: in the schema's order, each at most once."""
        schema = resolve(root, root)
        if root is _LOOSE or (_JOINT_KEYWORDS & schema.keys() and not properties(root)):
            return self._any_parameters(slot)
        required = schema.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise RequestError(f"in tools, the required list of {name} must be an array of strings", field=_FIELD)
        listed = {**properties(root), **{key: {} for key in required if key not in properties(root)}}
        members = []
        for key in listed:
            if key not in required and allows_nothing(listed[key]):
                continue
            if not re.fullmatch(KEY_CHARS[slot] + "+", key):
                message = f"in tools, {name} has the parameter {key[:140]!r}"
                raise RequestError(f"{message}, which the {self._format.name} format cannot write", field=_FIELD)
            members.append((self.add(self._parameter(slot, key, listed[key], root)), key not in required))
        return self._in_order(members, separator)

    def _in_order(self, members: Sequence[tuple[Symbol, bool]], separator: str) -> str:
        """Returns the rule for a list of members, each of which comes with whether it is optional."""
        # From the last member back: `first` is the rest if none has been written yet, and `later` if one has.
        first, later = "", ""
        for own, optional in reversed(members):
            skipped = first
            first = self.add(f"{own} {later}" + (f" | {skipped}" if skipped and optional else ""))
            first = Symbol(first + "?" * (not skipped and optional))
            later = self.add(f"({self._sequence([separator, own])}){'?' * optional} {later}")
        return first

    def _parameter(self, slot: Slot, key: str, schema: Any, root: Schema) -> str:
        return (self._xml_parameter if slot is Slot.XML else self._keyword)(key, schema, root)

    def _any_parameters(self, slot: Slot) -> str:
        key = f"/{KEY_CHARS[slot]}+/"
        if slot is Slot.XML:
            text = without(["</parameter>"])
            return self.add(rf'"<parameter=" {key} ">\n" ({text}) {_END_OF_PARAMETER}', terminal=True) + "*"
        start = self.add(f'{key} "="', terminal=True)
        one = self.add(f'{start} ("True" | "False" | "None" | {self._json({})})')
        return f'({one} (", " {one})*)?'

    def _keyword(self, key: str, schema: Any, root: Schema) -> str:
        value = '("True" | "False")' if _is_any_boolean(schema) else self._part(schema, root)
        return f"{literal(key + '=')} {value}"

    def _xml_parameter(self, key: str, schema: Any, root: Schema) -> str:
        opening = literal(f"<parameter={key}>\n")
        if not (plain := plain_string(schema, root)):
            # Qwen3.5's template, and so the model, writes a boolean as Python does.
            python = ' | "True" | "False"' * _is_any_boolean(schema)
            return f"{opening} ({self._part(schema, root)}{python}) {_END_OF_PARAMETER}"
        # One terminal with its end: the lexer is greedy, and would not give back the start of the closing tag.
        value = self.add(f"({self._plain_text(key, plain, '</parameter>')}) {_END_OF_PARAMETER}", terminal=True)
        return f"{opening} {value}"

    def _plain_text(self, key: str, plain: PlainString, closing: str) -> str:
        """Returns the expression of a terminal for a string that has no quotes, and is followed by `closing`."""
        own = plain.schema
        lengths = (own.get("minLength", 0), own.get("maxLength", ""))
        listed = [own["const"]] if "const" in own else own.get("enum", [""])
        options = [each for each in listed if isinstance(each, str)] if isinstance(listed, list) else []
        if not options:
            raise RequestError(f"in tools, the string {key[:140]} has an enum with no string", field=_FIELD)
        if not all(type(length) is int or length == "" for length in lengths):
            raise RequestError(f"in tools, the string {key[:140]} has a length that is no integer", field=_FIELD)
        text = f"({' | '.join(map(literal, options))})" if own.keys() & {"const", "enum"} else without([closing])
        return f"({text} & /(?s:.{{{lengths[0]},{lengths[1]}}})/)" + ' | "null"' * plain.nullable

    def _part(self, schema: Any, root: Schema) -> Symbol:
        """Returns the rule for one property's value. Its references still lead into the whole."""
        moved = _moved(schema, root, "root")
        whole = {"$defs": {"root": _moved(root, root, "root")}} if moved != schema else {}
        return self._json({"allOf": [moved]} | whole)

    def _json(self, schema: Schema) -> Symbol:
        return self.add(Constraint.json_schema(schema, _FIELD).expression)

    def _text_then(self, text: Symbol, marker: str) -> str:
        if marker in self._special_ids:
            return f"{text} {self._sequence([marker])}"
        return self.add(f"{text} {literal(marker)}", terminal=True)

    def _sequence(self, parts: Iterable[str]) -> str:
        """Returns the Lark expression for `parts` in order.

        Text is joined into one literal, or the greedy lexer could take one name for the start of another.
        """
        known = (Symbol(f"<[{self._special_ids[part]}]>") if part in self._special_ids else part for part in parts)
        runs = groupby(filter(None, known), lambda part: isinstance(part, Symbol))
        return " ".join(" ".join(run) if are_symbols else literal("".join(run)) for are_symbols, run in runs)


def without(markers: Sequence[str]) -> str:
    return f"{_ANY} & ~({_ANY} ({' | '.join(map(literal, markers))}) {_ANY})"


def allows_nothing(schema: Any) -> bool:
    return schema is False or (isinstance(schema, dict) and schema.get("not") == {})


def _is_any_boolean(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "boolean" and not schema.keys() & {"const", "enum"}


def _closed(tool: Tool) -> Schema:
    """Returns the tool's schema, closed to unlisted properties.

    JSON Schema allows them by default, but the function behind a tool does not.
    """
    schema = {"type": "object", **tool.schema}
    listed, required = schema.get("properties"), schema.get("required")
    if not isinstance(listed, dict) or schema.keys() & {*_JOINT_KEYWORDS, "additionalProperties"}:
        return schema
    names = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    unlisted: dict[str, Schema] = {key: {} for key in names if key not in listed}
    return schema | {"properties": listed | unlisted, "additionalProperties": False}


def _moved(part: Any, root: Schema, name: str) -> Any:
    """Returns `part` as it must read once `root` is `$defs[name]` of another schema."""
    own_id = root["$id"].rstrip("#") if isinstance(root.get("$id"), str) else ""

    def move(schema: dict[str, Any]) -> None:
        if isinstance(schema.get("$id"), str):
            del schema["$id"]
        if isinstance(anchor := schema.get("$anchor"), str):
            schema["$anchor"] = f"_{name}.{anchor}"
        if isinstance(reference := schema.get("$ref"), str):
            document, _, place = reference.partition("#")
            if document in ("", own_id):
                schema["$ref"] = f"#/$defs/{name}{place}" if place[:1] in ("", "/") else f"#_{name}.{place}"

    return map_schemas(part, move)
