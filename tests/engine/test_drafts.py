"""Whatever is guessed, a job gets the tokens that it would get without drafts."""

from dataclasses import replace

import pytest

from splitfire.engine.jobs import Failure, Finish
from splitfire.engine.sampler import SamplingParams
from splitfire.engine.spec_decode.costs import StepCosts
from splitfire.engine.spec_decode.speculator import Draft, Speculator
from splitfire.grammar.compiler import GrammarFiles, Grammars
from splitfire.grammar.constraints import Constraint
from splitfire.kv.spec import Window
from splitfire.worker.messages import write_outputs
from support.drafts import OUTPUTS, Script, scripted, with_twin
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import POISON, VOCAB_SIZE
from support.grammars import save_byte_tokenizer
from support.stack import wait_for

SAMPLINGS = [
    SamplingParams(temperature=0, logprobs=2),
    SamplingParams(seed=3),
    SamplingParams(temperature=0, presence_penalty=0.5, frequency_penalty=0.3),
    SamplingParams(seed=7, frequency_penalty=0.3, repetition_penalty=1.1, logit_bias={3: 2.0}),
]
SCHEMA = {"type": "array", "items": {"enum": ["value", "count", 12]}, "minItems": 8, "maxItems": 12}


def updates_of(jobs, **settings):
    rig = Rig(**settings)
    rig.submit(*jobs)
    wait_for(lambda: rig.run() or not rig.engine.requests)
    rig.assert_empty()
    return rig.updates, rig.counters


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    save_byte_tokenizer(folder := tmp_path_factory.mktemp("bytes"))
    return Grammars(GrammarFiles.read(folder), VOCAB_SIZE)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_right_drafts_are_all_accepted_up_to_max_tokens(sampling):
    job = make_job(0, prompt(20), 200, sampling=sampling)
    rig = Rig(speculator=scripted(0, lengths=[31]), max_num_seqs=1)
    rig.run(job)
    assert rig.updates == updates_of([job])[0]
    assert [plan.lengths for plan in rig.runner.plans] == [[20], *[[32]] * 6, [7]]
    assert rig.counters.draft_tokens == rig.counters.draft_tokens_accepted == 192
    assert [plan.has_prefill for plan in rig.runner.plans] == [True] + [False] * 7


def test_a_stop_token_inside_a_draft_ends_the_reply():
    job = make_job(0, prompt(20), 50)
    right = right_reply(job)
    updates, counters = updates_of([replace(job, stop_token_ids={right[9]})], speculator=scripted(0, lengths=[31]))
    assert [update.token_id for update in updates[0]] == right[:10]
    assert (updates[0][-1].finish, counters.draft_tokens_accepted) == (Finish.STOP, 8)


def test_a_wrong_guess_that_breaks_the_logits_does_no_harm():
    class Poisoner(Script):
        def _draft(self, sequence):
            return Draft([POISON], [1.0]) if sequence.max_draft_tokens else Draft()

    job = make_job(0, prompt(20), 9)
    updates, counters = updates_of([job], speculator=Speculator(Poisoner(0), StepCosts(), OUTPUTS))
    assert updates == updates_of([job])[0] and counters.draft_tokens == 7


def test_the_tokens_of_a_step_are_one_update():
    rig, messages = Rig(speculator=scripted(0, lengths=[4])), []
    rig.client.deliver = lambda outputs: messages.append(write_outputs([outputs]))
    rig.run(*(jobs := [make_job(job_id, prompt(5, job_id), 6, sampling=SAMPLINGS[0]) for job_id in (0, 1)]))
    assert [(update.id, update.token_ids, len(update.scores)) for update in messages[1].updates] == [
        (job.id, right_reply(job)[1:], 5) for job in jobs
    ]


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("pages", [6, 7, 8, 9])
def test_drafts_take_no_page_that_a_stream_will_need(pages, stages):
    jobs = [make_job(job_id, prompt(10 + 9 * job_id, job_id), 54 - 9 * job_id) for job_id in range(3)]
    updates, plain = updates_of(jobs, pages=pages, stages=stages)
    drafted, counters = updates_of(jobs, pages=pages, stages=stages, speculator=scripted(1, lengths=[31]))
    assert drafted == updates and counters.preemptions == plain.preemptions == 0 < counters.draft_tokens


def test_pages_that_only_wrong_guesses_used_are_given_back_and_not_published():
    rig = Rig(speculator=scripted(1, lengths=[31]), store={})
    rig.submit(make_job(0, prompt(20), 40))
    rig.steps(5)
    assert (rig.most_pages, rig.engine.manager.pages_in_use) == (2, 1)
    rig.engine.cancel(rig.client, 0)
    rig.run()
    assert not rig.transfers.store and not rig.engine.manager.pages_cached


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("proposer", ["right", "mixed", "wrong", "model"])
def test_constraints_hold_at_drafted_positions(grammars, proposer, overlap):
    grammar = Constraint.json_schema(SCHEMA, "schema").grammar
    jobs = [make_job(at, prompt(5, at), 200, sampling=each, grammar=grammar) for at, each in enumerate(SAMPLINGS)]
    plain, _ = updates_of(jobs, grammars=grammars)
    if proposer == "model":
        speculator = with_twin(0)[0]
    else:
        wrong = {"right": 0, "mixed": 0.2, "wrong": 1}[proposer]
        speculator = scripted(wrong, reply_of=lambda job: [update.token_id for update in plain[job.id]])
    updates, counters = updates_of(jobs, grammars=grammars, speculator=speculator, overlap=overlap)
    assert updates == plain and not any(isinstance(own[-1], Failure) for own in updates.values())
    assert counters.draft_tokens_accepted == 0 if proposer == "wrong" else counters.draft_tokens_accepted > 40
    assert proposer in ("mixed", "wrong") or counters.draft_tokens_accepted == counters.draft_tokens


def test_a_grammar_that_cannot_be_rolled_back_goes_on_without_drafts(grammars):
    grammar = 'start: head "end" /[0-9]{20}/\nhead[max_tokens=6]: /[a-z]+/'
    job = make_job(0, prompt(5), 100, sampling=SAMPLINGS[1], grammar=grammar)
    plain, _ = updates_of([job], grammars=grammars)
    speculator = scripted(0, lengths=[2], reply_of=lambda job: [update.token_id for update in plain[0]])
    updates, counters = updates_of([job], grammars=grammars, speculator=speculator)
    assert updates == plain and plain[0][-1].finish == Finish.STOP and counters.draft_tokens == 2


@pytest.mark.parametrize("windows", [(None,), (None, Window(33, False)), (Window(7, False), Window(100, True))])
def test_a_draft_model_that_equals_the_target_is_always_right(windows):
    """So its KV, its random numbers and its penalties are the target's. The second turn finds the first's pages."""
    speculator, model, twin = with_twin(0, windows=windows)
    rig = Rig(speculator=speculator, windows=windows, step_s=lambda rows: 64 + rows)
    jobs = [make_job(at, prompt(50 + 70 * at, at), 120, sampling=each) for at, each in enumerate(SAMPLINGS)]
    rig.run(*jobs)
    assert [rig.tokens(job.id) for job in jobs] == [right_reply(job, windows=windows) for job in jobs]
    assert rig.counters.draft_tokens_accepted == rig.counters.draft_tokens > 300
    twin.plans.clear()
    rig.run(job := make_job(4, jobs[3].token_ids + rig.tokens(3) + prompt(5), 60))
    assert rig.tokens(4) == right_reply(job, windows=windows) and twin.plans[0].starts[0] >= 352
    assert rig.counters.draft_tokens_accepted == rig.counters.draft_tokens and model.cache.manager.pages_in_use == 0


def test_a_draft_model_reads_a_long_prompt_a_chunk_between_steps():
    speculator, _, twin = with_twin(0, relative_cost=0.02)
    rig = Rig(speculator=speculator)
    rig.submit(make_job(0, prompt(1500), 400))
    while not rig.counters.draft_tokens:
        twin.plans.clear()
        rig.steps(1)
        assert sum(len(plan.token_ids) for plan in twin.plans if not plan.output_rows) <= 128
    assert 10 < len(rig.tokens(0)) < 30


def test_a_draft_model_stops_at_the_end_of_its_context_or_its_pool():
    job = make_job(0, prompt(20), 150)
    for settings in ({"max_model_len": 64}, {"num_pages": 2}):
        updates, counters = updates_of([job], speculator=with_twin(0, **settings)[0])
        assert updates == updates_of([job])[0] and 30 < counters.draft_tokens_accepted <= 44
