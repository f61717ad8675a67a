"""How many sampled replies to varied schemas end and validate, and what a constraint costs in decode speed."""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from jsonschema import Draft202012Validator
from measure import print_table

from splitfire.config import DEFAULT_MODEL
from support.stack import connect, fetch, serve

TEXT, NUMBER, INTEGER, FLAG = ({"type": kind} for kind in ("string", "number", "integer", "boolean"))
BATCH = 16


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


def formatted(name):
    return TEXT | {"format": name}


LINK = record(name=TEXT, next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})
TASKS = {
    "Invent a person.": record(name=TEXT, age=INTEGER | {"minimum": 0, "maximum": 120}),
    "Is 'the soup was cold' praise?": record(mood={"enum": ["good", "bad", "neutral"]}, sure=FLAG),
    "Name three fruits.": array(TEXT, minItems=3, maxItems=3),
    "List some primes.": record(primes=array(INTEGER)),
    "Where is Lima?": record(city=TEXT, place=record(latitude=NUMBER, longitude=NUMBER)),
    "Plan a meeting.": record(title=TEXT, day=formatted("date"), start=formatted("time")),
    "Invent a contact.": record(email=formatted("email"), phone=TEXT | {"pattern": "^[0-9]{3}-[0-9]{4}$"}),
    "Describe a cat.": {"type": "object"},
    "Describe a book.": {"type": "object", "properties": {"title": TEXT, "year": INTEGER}, "required": ["title"]},
    "Order two things.": record(order=array(record(item=TEXT, count=INTEGER | {"minimum": 1}), maxItems=4)),
    "Give a shape.": {"oneOf": [record(kind={"const": "disc"}, radius=NUMBER), record(kind={"const": "dot"})]},
    "Name two stations on a line.": {"$defs": {"link": LINK}, "$ref": "#/$defs/link"},
    "Price two drinks.": {"type": "object", "additionalProperties": NUMBER},
    "Write a short slogan.": record(slogan=TEXT | {"minLength": 5, "maxLength": 60}),
    "Give a point with a label.": array(False, prefixItems=[NUMBER, NUMBER, TEXT], minItems=3),
    "Invent a user.": record(id=formatted("uuid"), nickname={"type": ["string", "null"]}),
    "Rate a film.": {"allOf": [{"type": "object", "required": ["stars"]}, record(stars={"enum": [1, 2, 3, 4, 5]})]},
    "Translate 'thank you' into French.": record(language={"const": "français"}, text=TEXT),
    "Invent a server.": record(address=formatted("ipv4"), port=INTEGER | {"multipleOf": 10, "maximum": 9000}),
    "What is 12 times 3?": record(reason=TEXT, answer=INTEGER),
}
ENDLESS = array(record(name=TEXT, age=INTEGER, town=TEXT | {"maxLength": 30}), minItems=100)


def chat(question, schema, **fields):
    body = {"messages": [{"role": "user", "content": f"{question} Answer in JSON."}], "temperature": 1, **fields}
    return body | ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}} if schema else {})


def outcomes(stack, replies, max_tokens):
    assert "time" in Draft202012Validator.FORMAT_CHECKER.checkers, "install rfc3339-validator, or any time would pass"

    def ask(seed):
        """Whether it ended on its own, and whether it validates."""
        question, schema = list(TASKS.items())[seed % len(TASKS)]
        body = chat(question, schema, seed=seed, max_tokens=max_tokens)
        status, answer = fetch(f"{stack.url}/v1/chat/completions", body)
        assert status == 200, answer
        (choice,) = json.loads(answer)["choices"]
        if choice["finish_reason"] != "stop":
            return False, False
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        return True, validator.is_valid(json.loads(choice["message"]["content"]))

    with ThreadPoolExecutor(2 * BATCH) as clients:
        ended, valid = map(sum, zip(*clients.map(ask, range(replies)), strict=True))
    yield f"Replies to {min(replies, len(TASKS))} schemas that end within {max_tokens} tokens", f"{ended} of {replies}"
    yield "Of those, valid", f"{valid} of {ended}"


def tokens_per_s(stack, schema, streams, tokens, seed):
    """Between the first token and the last, over the replies to one request."""
    body = chat("List people.", schema, n=streams, seed=seed, max_tokens=tokens, ignore_eos=True, stream=True)
    with connect(stack.url) as link:
        link.request("POST", "/v1/chat/completions", json.dumps(body))
        times = [time.perf_counter() for line in link.getresponse() if b'"delta":{"content"' in line]
    assert len(times) == streams * tokens
    return (len(times) - streams) / (times[-1] - times[streams - 1])


def costs(stack, rounds):
    for streams, tokens in ((1, 48), (BATCH, 20)):
        free, bound = [], []
        for turn in range(rounds):
            for schema, rates in ((None, free), (ENDLESS, bound))[:: 1 if turn % 2 else -1]:
                rates.append(tokens_per_s(stack, schema, streams, tokens, turn))
        cost = statistics.median(1 - slower / faster for faster, slower in zip(free, bound, strict=True))
        speeds = f"{statistics.median(bound):.1f} against {statistics.median(free):.1f} tokens/s"
        yield f"Cost of a schema, {streams} at a time", f"{cost:+.1%}: {speeds}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--replies", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with serve(model=options.model) as stack:
        rows = [*outcomes(stack, options.replies, options.max_tokens), *costs(stack, options.rounds)]
    print_table(["Measure", "Result"], rows)


if __name__ == "__main__":
    main()
