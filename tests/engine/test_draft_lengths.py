"""What is guessed, and how much of it is checked. Times are simulated."""

import random

import pytest

from splitfire.engine.spec_decode.costs import CPU_WEIGHTS_ROWS, StepCosts
from splitfire.engine.spec_decode.lengths import choose_lengths
from splitfire.engine.spec_decode.ngram import Lookup, NgramProposer
from splitfire.engine.spec_decode.speculator import Speculator
from support.drafts import OUTPUTS, with_twin
from support.engine_rig import Rig, make_job, prompt

MACHINES = {
    "tiles of two rows": lambda rows: 2 + rows + rows % 2,
    "bound by arithmetic": lambda rows: rows,
    "bound by memory": lambda rows: 100 + rows / 4,
}


def measured(step_s):
    """On a host whose speed jitters and drifts."""
    costs, rng = StepCosts(), random.Random(0)
    for step in range(600):
        rows = rng.choice([1, 1, 2, 3, 4, 6, 8, 16, 32])
        costs.record(rows, step_s(rows) * (1 + step / 200) * rng.uniform(0.95, 1.05) * (5 if step % 97 == 0 else 1))
    return costs


@pytest.mark.parametrize("machine", MACHINES)
def test_the_costs_of_rows_are_learned(machine):
    step_s, sizes = MACHINES[machine], (2, 4, 8, 16, 32)
    assert list(map(measured(step_s).cost, sizes)) == pytest.approx([step_s(n) / step_s(1) for n in sizes], rel=0.2)


def test_lengths_follow_acceptance_load_and_machine():
    def lengths(acceptance, streams, machine="tiles of two rows", spare_rows=100):
        chances = [[acceptance ** (index + 1) for index in range(31)]] * streams
        return choose_lengths(chances, measured(MACHINES[machine]), spare_rows).lengths

    assert lengths(0.3, 1) == [1] and 3 <= lengths(0.9, 1)[0] < lengths(0.99, 1)[0]
    assert lengths(0.7, 16) == [0] * 16 and lengths(0.9, 1, "bound by arithmetic") == [0]
    assert min(lengths(0.7, 4, "bound by memory")) >= 3
    assert lengths(0.99, 2, "bound by memory", spare_rows=6) == [3, 3]


def test_one_streams_drafts_do_not_slow_the_others_much():
    costs = measured(MACHINES["tiles of two rows"])
    assert choose_lengths([[1.0] * 31], costs, 100).lengths[0] > 15
    assert choose_lengths([[1.0] * 31, [], [], []], costs, 100).lengths[0] <= 2


def test_a_copy_is_found_and_found_again_after_an_edit():
    text = random.Random(0).sample(range(5000), 300)
    text[250] = text[141]  # a later, misleading occurrence
    lookup = Lookup(token_ids := [*text, 7000, *text[100:103]], 1000)
    assert (first := lookup.propose(31)).token_ids[:3] == text[103:106]
    token_ids += text[103:140]
    assert (later := lookup.propose(31)).token_ids == text[140:171] and later.chances[0] > 0.9 > first.chances[0]
    token_ids.append(7001)
    assert lookup.propose(31).token_ids == []
    token_ids.append(text[141])
    assert lookup.propose(3).token_ids == text[142:145]


def test_a_reply_that_repeats_itself_is_continued_beyond_its_end():
    lookup = Lookup(token_ids := [1], 100)
    token_ids += [5, 6, 7] * 12
    assert lookup.propose(7).token_ids == [5, 6, 7, 5, 6, 7, 5]


def test_a_long_prompt_is_indexed_in_bounded_memory():
    text = random.Random(0).choices(range(50_000), k=300_000)
    lookup = Lookup(text + text[280_000:280_009], 1 << 20)
    assert lookup.propose(4).token_ids == text[280_009:280_013]
    assert len(lookup._ends) * lookup._ends.itemsize == 1 << 20


def run_s(speculator, streams, rounds=3, step_s=lambda rows: 3 + rows):
    rig = Rig(pages=200, speculator=speculator, step_s=step_s)
    for first in range(0, rounds * streams, streams):
        rig.run(*(make_job(at, prompt(110, at), 96) for at in range(first, first + streams)))
    return rig.runner.busy_s - sum(step_s(len(plan.token_ids)) for plan in rig.runner.plans if plan.has_prefill)


@pytest.mark.parametrize("streams", [1, 16])
def test_useless_guesses_cost_little(streams):
    rounds = 6 if streams == 1 else 1  # the first reply pays for finding out that the draft model is useless
    plain_s = run_s(None, streams, rounds)
    assert run_s(Speculator(NgramProposer(), StepCosts(), OUTPUTS), streams, rounds) < 1.02 * plain_s
    speculator, _, twin = with_twin(1, relative_cost=0.3, weights_rows=CPU_WEIGHTS_ROWS, num_pages=200)
    assert run_s(speculator, streams, rounds) + twin.busy_s < 1.05 * plain_s


def test_a_good_draft_model_is_used_only_where_it_pays():
    speculator, _, twin = with_twin(0.05, relative_cost=0.1, weights_rows=CPU_WEIGHTS_ROWS, num_pages=200)
    assert run_s(speculator, 1) + twin.busy_s < 0.7 * run_s(None, 1)
    speculator, _, twin = with_twin(0.05, relative_cost=0.3, weights_rows=CPU_WEIGHTS_ROWS, num_pages=200)
    assert run_s(speculator, 16, rounds=1) + twin.busy_s < 1.01 * run_s(None, 16, rounds=1)
