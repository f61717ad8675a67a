"""Allowed tokens, bad words, a budget for reasoning and prompt scores, however a job's steps fall."""

import math
from dataclasses import replace

import numpy as np
import pytest

from splitfire.engine.jobs import Failure, Finish, Limits, PromptScores, Token
from splitfire.engine.sampler import LogitsProcessor, SamplingParams
from splitfire.engine.token_rules import BAN, FORCE, ReasoningBudget, TokenRules
from splitfire.errors import RequestError
from splitfire.grammar.compiler import GrammarFiles, Grammars
from splitfire.grammar.constraints import Constraint
from splitfire.tokenizer.tokenizer import Tokenizer
from splitfire.v1.worker_pb2 import Job as JobMessage
from splitfire.worker.messages import read_job
from support.drafts import scripted, with_twin
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import VOCAB_SIZE
from support.grammars import save_byte_tokenizer
from support.stack import wait_for

ALLOWED = (7, 31, 32, 500, 998)
OPEN, CLOSE = 8, 9


def only(*token_ids, seed=1):
    mask = sum(1 << token_id for token_id in set(token_ids)).to_bytes(max(token_ids) // 8 + 1, "little")
    return SamplingParams(seed=seed, allowed_token_mask=mask)


def finish(rig, *jobs):
    rig.submit(*jobs)
    wait_for(lambda: rig.run() or not rig.engine.requests)
    rig.assert_empty()
    return [rig.tokens(job.id) for job in jobs]


def shifts(rules, prompt_ids, completion, draft=()):
    edits = LogitsProcessor(SamplingParams(rules=rules), prompt_ids + completion, len(prompt_ids)).edits(draft)
    return {} if edits is None else dict(zip(edits["token_id"].tolist(), edits["shift"].tolist(), strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_byte_tokenizer(path := tmp_path_factory.mktemp("bytes"))
    return path


@pytest.mark.parametrize(
    "rules",
    [
        None,
        TokenRules(min_tokens=50, stop_token_ids=(2,)),
        TokenRules(completion_biases={(7, 31): -math.inf, (32, 32, 500): -math.inf}),
        TokenRules(reasoning_budget=ReasoningBudget(1, 7, 998)),
        TokenRules(reasoning_budget=ReasoningBudget(41, None, CLOSE)),
    ],
)
def test_a_completion_is_the_same_with_overlap_stages_drafts_preemption_and_failover(rules):
    """The fake runner picks a token by a hash of the logit edits, so a rule that applies a token late would show."""
    jobs = [make_job(at, prompt(20, at), 90, sampling=replace(only(*ALLOWED, seed=at), rules=rules)) for at in range(3)]
    right = finish(Rig(), *jobs)
    assert all(set(tokens) == set(ALLOWED) for tokens in right)
    assert (finish(Rig(), *(replace(job, sampling=only(*ALLOWED, seed=job.id)) for job in jobs)) == right) == (
        not rules
    )
    small = Rig(pages=6)
    drafting = [Rig(speculator=each) for each in (scripted(0.2, reply_of=lambda job: right[job.id]), with_twin(0.2)[0])]
    for rig in (Rig(overlap=True), Rig(stages=2), small, *drafting):
        assert finish(rig, *jobs) == right
    assert small.counters.preemptions and all(rig.counters.draft_tokens_accepted for rig in drafting)
    moved = replace(jobs[0], token_ids=jobs[0].token_ids + right[0][:40])
    assert finish(Rig(), moved) == [right[0][40:]]


def test_a_neighbours_allowed_tokens_change_nothing():
    plain = make_job(1, prompt(9), 30)
    assert finish(Rig(), make_job(0, prompt(9), 30, sampling=only(5)), plain) == [[5] * 30, right_reply(plain)]


def test_a_grammar_and_allowed_tokens_both_hold_or_the_job_fails(folder):
    tokenizer, rig = Tokenizer(folder), Rig(grammars=Grammars(GrammarFiles.read(folder), VOCAB_SIZE))
    ids = {text: tokenizer.encode(text)[0] for text in "b7x"}
    grammar = Constraint.regex("[a-z]{6}[0-9]", "regex").grammar
    jobs = [
        make_job(at, prompt(5), 30, sampling=only(*map(ids.get, texts)), grammar=grammar)
        for at, texts in enumerate(("b7", "bx"))
    ]
    possible, impossible = finish(rig, *jobs)
    assert (tokenizer.decode(possible[:-1]), rig.updates[0][-1].finish) == ("bbbbbb7", Finish.STOP)
    assert len(impossible) == 6 and set(impossible) <= {ids["b"], ids["x"]}
    assert isinstance(failure := rig.updates[1][-1], Failure) and "allowed_token_ids" in str(failure.error)


@pytest.mark.parametrize("sampling", [only(VOCAB_SIZE), SamplingParams(allowed_token_mask=b"\0")])
def test_no_bad_mask_reaches_the_kernels(sampling):
    with pytest.raises(RequestError, match="allowed_token_mask"):
        Limits(VOCAB_SIZE, 100, 100, False).check(make_job(0, [1], sampling=sampling))


def test_a_bad_word_counts_only_within_the_completion():
    rules = TokenRules(completion_biases={(1, 2, 3): -math.inf})
    assert shifts(rules, [0], [1, 2]) == shifts(rules, [0], [5, 1], [2]) == shifts(rules, [0], [], [1, 2]) == {3: BAN}
    assert shifts(rules, [1, 2], []) == shifts(rules, [1], [2]) == shifts(rules, [1], [], [2]) == {}


@pytest.mark.parametrize(
    ("opening", "completion", "forced"),
    [
        (OPEN, [1, 1, 1], False),
        (OPEN, [OPEN, 1], False),
        (OPEN, [1, OPEN, 1, 1], True),
        (OPEN, [OPEN, 1, 1, 1], True),
        (OPEN, [OPEN, 1, 1, CLOSE], False),
        (OPEN, [OPEN, CLOSE, OPEN, 1, 1, 1], False),
        (None, [1], False),
        (None, [1, 1], True),
    ],
)
def test_reasoning_is_closed_at_its_budget_wherever_a_draft_begins(opening, completion, forced):
    rules = TokenRules(reasoning_budget=ReasoningBudget(2, opening, CLOSE))
    for cut in range(len(completion) + 1):
        assert shifts(rules, [OPEN, CLOSE], completion[:cut], completion[cut:]) == ({CLOSE: FORCE} if forced else {})


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(None, 3), (1, 4), (5, 0)])
def test_the_prompt_has_its_own_count_of_likeliest_tokens(logprobs, prompt_logprobs):
    sampling = SamplingParams(temperature=0, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    finish(rig := Rig(max_num_seqs=6), job := make_job(0, prompt(40), sampling=sampling, score_from=1))
    scores = [each for update in rig.updates[0] if isinstance(update, PromptScores) for each in update.logprobs]
    assert [each.top_token_ids for each in scores] == [list(range(prompt_logprobs))] * 39
    tokens = [update for update in rig.updates[0] if isinstance(update, Token)]
    assert [each.logprobs and len(each.logprobs.top_token_ids) for each in tokens] == [logprobs] * 8
    assert rig.tokens(0) == right_reply(job)


def test_a_parameter_that_can_change_nothing_leaves_a_job_on_the_fast_path():
    """Benchmarks send min_tokens with ignore_eos, and a scored prompt's job goes on to a decode worker."""
    message = JobMessage(token_ids=[1], sampling={"token_rules": {"min_tokens": 9}, "prompt_logprobs": 5, "seed": 0})
    assert read_job(message).sampling == SamplingParams()


def test_a_draft_model_that_lacks_every_allowed_token_gets_no_empty_mask():
    _, model, runner = with_twin(0)
    runner.vocab_size = 990
    mask = np.frombuffer(only(991).allowed_token_mask.ljust(128, b"\0"), np.uint32)
    assert model._for_own_vocabulary(None, mask) == (None, None)
