"""Repairs for chat histories that are valid in a client's API, but that a chat template would refuse or drop part of.

A repair comes with example histories, and a template needs it if it cannot show one of them. Each keeps all the text,
and returns the history unchanged where it does not apply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from splitfire.chat.template import Message
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.history import SYSTEM_ROLES, calls_as_text, earlier_call, results_as_user

History = Sequence[Message]
Fix = Callable[[History, Format], History]

# These two keys ask the renderer for what no template can express. See `HistoryRenderer`.
TEXT_BEFORE_CALLS = "text_before_calls"  # text that is put into the prompt just before the message's calls
FILLER = "filler"  # the message only satisfies the template's check of the roles, and is cut out of the prompt

_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class Repair:
    examples: Sequence[History]
    fixes: Sequence[Fix]  # the first one with which the template shows the examples is used


def has_text(message: Message) -> bool:
    """Returns whether a message has more than white space, which a template may drop without loss."""
    return bool(message["content"].strip())


def _one_system(messages: History, _: Format) -> History:
    """Joins the system messages that open a chat, and makes each later one a user's."""
    opening = list(takewhile(_is_system, messages))
    joined = [_joined(opening)] if opening else []
    return [*joined, *({**each, "role": "user"} if _is_system(each) else each for each in messages[len(opening) :])]


def _no_orphan_results(messages: History, _: Format) -> History:
    """Makes each tool result that answers no call a user's message."""
    turns, unanswered = [], 0
    for message in messages:
        is_result = message["role"] == "tool"
        turns.append(results_as_user([message]) if is_result and unanswered <= 0 else message)
        unanswered = unanswered - 1 if is_result else len(message.get("tool_calls", ()))
    return turns


def _no_empty_answers(messages: History, _: Format) -> History:
    return [each for each in messages if each["role"] != "assistant" or has_text(each) or "tool_calls" in each]


def _some_user(messages: History, format: Format) -> History:
    """Adds an empty user message to a chat that has none."""
    return messages if any(each["role"] == "user" for each in messages) else _user_first(messages, format)


def _user_first(messages: History, _: Format) -> History:
    """Adds an empty user message after the system prompt, unless a user's is there."""
    at = len(list(takewhile(_is_system, messages)))
    if at < len(messages) and messages[at]["role"] == "user":
        return messages
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def _no_repeated_roles(messages: History, _: Format) -> History:
    """Joins adjacent messages of the user, and of the assistant unless that would move text ahead of a call."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] in ("user", "assistant") and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _system_in_first_user(messages: History, _: Format) -> History:
    return _system_in_user(messages, 0)


def _system_in_last_user(messages: History, _: Format) -> History:
    """Puts the system prompt where Mistral Nemo's template does, which drops it unless the chat ends with the user."""
    return _system_in_user(messages, -1)


def _system_in_user(messages: History, which: int) -> History:
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not users or not _is_system(messages[0]):
        return messages
    at = users[which]
    joined = {**messages[at], "content": messages[0]["content"] + _SEPARATOR + messages[at]["content"]}
    return [*messages[1:at], joined, *messages[at + 1 :]]


def _calls_beside_text_as_text(messages: History, format: Format) -> History:
    """Writes a message's calls into its text. That takes a format with a marker, whose calls may follow text."""
    if not format.writes_marker or format.preamble:
        return messages
    return [calls_as_text(each, format) if _has_text_and_calls(each) else each for each in messages]


def _text_spliced_before_calls(messages: History, format: Format) -> History:
    if not format.writes_marker:
        return messages
    return [
        {**each, "content": "", TEXT_BEFORE_CALLS: each["content"]} if _has_text_and_calls(each) else each
        for each in messages
    ]


def _text_apart_from_calls(messages: History, _: Format) -> History:
    turns: list[Message] = []
    for message in messages:
        if _has_text_and_calls(message):
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            turns.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
        else:
            turns.append(message)
    return turns


def _answer_before_user(messages: History, _: Format) -> History:
    """Adds a filler where a user speaks after calls or results. Mistral's templates count neither as an answer."""
    turns: list[Message] = []
    for message in messages:
        if message["role"] == "user" and turns and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": "", FILLER: True})
        turns.append(message)
    return turns


def _is_system(message: Message) -> bool:
    return message["role"] in SYSTEM_ROLES


def _has_text_and_calls(message: Message) -> bool:
    return has_text(message) and "tool_calls" in message


def _joined(run: History) -> Message:
    if len(run) == 1:
        return run[0]
    turn: dict[str, Any] = {**run[-1], **run[0]}
    for key in turn.keys() & {"content", "reasoning_content"}:
        turn[key] = _SEPARATOR.join(message[key] for message in run if message.get(key))
    return turn


_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
_SILENCE = {"role": "assistant", "content": ""}
_CALL = _SILENCE | {"tool_calls": [earlier_call("call_1", "f", {"key": "a"})]}
_TEXT_AND_CALL = _CALL | _ANSWER
_RESULT = {"role": "tool", "content": "a", "tool_call_id": "call_1"}

# In the order in which they are applied: one may bring about what a later one repairs.
REPAIRS = (
    Repair([[_SYSTEM, _SYSTEM, _USER], [_SYSTEM, _USER, _ANSWER, _SYSTEM, _USER]], [_one_system]),
    Repair([[_USER, _SILENCE, _USER]], [_no_empty_answers]),
    Repair([[_SYSTEM]], [_some_user]),
    Repair([[_ANSWER, _USER], [_CALL, _RESULT, _USER]], [_user_first]),
    Repair([[_USER, _ANSWER, _RESULT, _ANSWER, _USER]], [_no_orphan_results]),
    Repair([[_USER, _USER], [_USER, _ANSWER, _ANSWER, _USER]], [_no_repeated_roles]),
    Repair([[_SYSTEM, _USER]], [_system_in_first_user]),
    Repair([[_SYSTEM, _USER, _ANSWER]], [_system_in_last_user]),
    Repair(
        [[_USER, _TEXT_AND_CALL, _RESULT, _TEXT_AND_CALL, _RESULT], [_USER, _TEXT_AND_CALL, _RESULT, _ANSWER, _USER]],
        [_calls_beside_text_as_text, _text_spliced_before_calls, _text_apart_from_calls],
    ),
    Repair([[_USER, _CALL, _RESULT, _USER]], [_answer_before_user]),
)
