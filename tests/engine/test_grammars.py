"""Constrained jobs on a model that picks any allowed token, and has more tokens than its tokeniser."""

import json
import threading
from dataclasses import replace
from unittest import mock

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits
from structlog.testing import capture_logs

from splitfire.engine.jobs import Failure, Finish
from splitfire.engine.sampler import SamplingParams
from splitfire.grammar import check as grammar_check
from splitfire.grammar.compiler import GrammarFiles, Grammars
from splitfire.grammar.constraints import Constraint
from splitfire.grammar.matcher import Compiled
from splitfire.tokenizer.tokenizer import Tokenizer
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import VOCAB_SIZE
from support.grammars import save_byte_tokenizer
from support.stack import wait_for

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "tags": {"items": {"enum": [1, "é"]}, "type": "array"}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
GRAMMAR = Constraint.json_schema(SCHEMA, "schema").grammar


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_byte_tokenizer(path := tmp_path_factory.mktemp("bytes"))
    return path


@pytest.fixture(scope="module")
def grammars(folder):
    return Grammars(GrammarFiles.read(folder), VOCAB_SIZE)


def constrained(job_id, grammar=GRAMMAR):
    return make_job(job_id, prompt(5, job_id), 300, sampling=SamplingParams(seed=job_id), grammar=grammar)


def finish(rig, *jobs):
    rig.submit(*jobs)
    wait_for(lambda: rig.run() or not rig.engine.requests)
    rig.assert_empty()


@pytest.mark.parametrize("device", [{}, {"stages": 2}, {"overlap": True}])
def test_replies_validate_and_go_on_the_same_from_any_token(folder, grammars, device):
    rig, jobs = Rig(grammars=grammars, **device), [constrained(job_id) for job_id in range(16)]
    finish(rig, *jobs)
    for job in jobs:
        assert rig.updates[job.id][-1].finish == Finish.STOP
        jsonschema.validate(json.loads(Tokenizer(folder).decode(rig.tokens(job.id)[:-1])), SCHEMA)
    assert {rig.tokens(job.id)[-1] for job in jobs} == {0, 1}
    whole, other = rig.tokens(0), Rig(grammars=grammars)
    finish(other, *(replace(jobs[0], id=at, token_ids=jobs[0].token_ids + whole[:at]) for at in range(len(whole))))
    assert [other.tokens(at) for at in range(len(whole))] == [whole[at:] for at in range(len(whole))]


def test_others_run_while_a_grammar_compiles(folder, monkeypatch):
    may_load, renew = threading.Event(), Compiled.renew
    monkeypatch.setattr(Compiled, "renew", lambda self: may_load.wait() and renew(self))
    rig = Rig(grammars=Grammars(GrammarFiles.read(folder), VOCAB_SIZE))
    rig.submit(constrained(0), constrained(1), constrained(2))
    rig.engine.cancel(rig.client, 1)
    rig.engine.pause(rig.client, 2)
    rig.engine.resume(rig.client, 0)
    try:
        rig.run(plain := make_job(3, prompt(9)))
        assert rig.tokens(3) == right_reply(plain) and set(rig.updates) == {3}
    finally:
        may_load.set()
    wait_for(lambda: rig.run() or rig.engine.requests == 1)
    assert set(rig.updates) == {0, 3}
    rig.engine.resume(rig.client, 2)
    finish(rig)
    assert rig.updates[2][-1].finish == Finish.STOP


def test_a_prepared_worker_loads_nothing_more_and_may_lack_a_tokeniser(folder, tmp_path):
    prepared = Grammars(GrammarFiles.read(folder), VOCAB_SIZE)
    prepared.prepare()
    with mock.patch.object(Tokenizer, "__init__", side_effect=AssertionError):
        assert prepared.start(GRAMMAR, []).result().allowed.any()
    lacking = Grammars(GrammarFiles.read(tmp_path), VOCAB_SIZE)
    lacking.prepare()
    assert "tokenizer.json is missing" in str(lacking.start(GRAMMAR, []).exception())


def test_a_matcher_that_stops_fails_only_its_job(grammars):
    # After four tokens, the parser has more alternatives before it than its limit.
    alternatives = " | ".join(f'"a" "b{number}"' for number in range(2100))
    late = f"start: {'/[0-9]/ /[A-Z]/ ' * 2} more\nmore: {alternatives}"
    astray = replace(constrained(2), token_ids=[*prompt(5), 999])
    rig, plain = Rig(grammars=grammars), make_job(3, prompt(9), 40)
    with capture_logs() as lines:
        finish(rig, constrained(0, late), constrained(1, "start: nothing"), astray, plain)
    assert "constraint failed" in str(lines) and "nothing" not in str(lines)
    assert all(isinstance(rig.updates[job_id][-1], Failure) for job_id in range(3))
    assert "nothing" in str(rig.updates[1][-1].error)
    assert rig.tokens(0) and rig.tokens(3) == right_reply(plain)


def test_masks_along_a_draft_leave_the_matcher_where_it_was(folder, grammars):
    grammar, ids = Constraint.regex("[a-c][0-9][x-z]", "").grammar, Tokenizer(folder).encode("a7z")
    matcher = grammars.start(grammar, []).result()
    expected = [grammars.start(grammar, ids[:at]).result().allowed for at in range(4)]
    np.testing.assert_array_equal(matcher.allowed_along([*ids, 0, 0]), expected)
    np.testing.assert_array_equal(matcher.allowed_along([ids[0], ids[2], ids[1]]), expected[:2])
    for token_id, mask in zip(ids, expected[1:], strict=True):
        matcher.accept(token_id)
        np.testing.assert_array_equal(matcher.allowed, mask)


def test_a_lexer_that_fills_up_fails_neither_a_long_reply_nor_the_next(folder, monkeypatch):
    monkeypatch.setattr(grammar_check, "LIMITS", LLParserLimits(max_lexer_states=1500))
    renewals, renew = [], Compiled.renew
    monkeypatch.setattr(Compiled, "renew", lambda self: renewals.append(renew(self)))
    grammars, text = (
        Grammars(GrammarFiles.read(folder), VOCAB_SIZE),
        Tokenizer(folder).encode('"' + "xy " * 200),
    )
    grammar = Constraint.json_schema({"type": "string", "maxLength": 9000, "pattern": r"\S"}, "schema").grammar
    for matcher in [grammars.start(grammar, []).result() for _ in range(2)]:
        for token_id in text:
            matcher.accept(token_id)
    assert len(renewals) > 1
    assert (grammars.start(grammar, text).result().allowed == matcher.allowed).all()
