"""Bans and biases, against transformers' logits processors."""

import math
from random import Random

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as theirs

from splitfire.engine.jobs import Job, Limits
from splitfire.engine.sampler import LogitsProcessor, SamplingParams
from splitfire.engine.token_rules import TokenRules
from splitfire.errors import RequestError
from support.native import open_back_end
from support.sampling import sample_rows

VOCAB_SIZE = 6


def test_the_logits_are_those_of_transformers_after_a_move_and_along_a_draft():
    random = Random(0)

    def tokens(least, most):
        return random.choices(range(VOCAB_SIZE), k=random.randint(least, most))

    for _ in range(300):
        prompt, moved, accepted, draft = tokens(3, 8), tokens(0, 3), tokens(0, 3), tokens(0, 4)
        biases = {tuple(tokens(1, 3)): random.choice([-2.0, 3.0, -math.inf]) for _ in range(4)}
        rules = TokenRules(random.randint(0, 6), [0], [1], random.randint(0, 4), biases)
        params = SamplingParams(logit_bias={2: -math.inf, 3: 1.5}, rules=rules)
        sampler = LogitsProcessor(params, prompt + moved, len(prompt))
        for token_id in accepted:
            sampler.accept(token_id)
        edits, ours = sampler.edits(draft), np.zeros(VOCAB_SIZE)
        ours[edits["token_id"]] = edits["shift"]

        processors = [
            theirs.SequenceBiasLogitsProcessor(biases),
            theirs.SequenceBiasLogitsProcessor({(3,): 1.5}),
            theirs.MinNewTokensLengthLogitsProcessor(len(prompt), rules.min_tokens, 0),
            theirs.SuppressTokensLogitsProcessor([2]),
            theirs.SuppressTokensAtBeginLogitsProcessor([1], len(prompt)),
            *([theirs.NoRepeatNGramLogitsProcessor(size)] if (size := rules.no_repeat_ngram_size) else []),
        ]
        so_far = torch.tensor([prompt + moved + accepted + draft])
        expected = theirs.LogitsProcessorList(processors)(so_far, torch.zeros(1, VOCAB_SIZE))[0]
        assert np.where(ours < -30_000, -np.inf, ours).tolist() == expected.tolist()


@pytest.mark.parametrize("temperature", [0, 1e-5, 0.1])
def test_a_banned_token_is_chosen_only_where_a_grammar_allows_no_other(temperature):
    logits = np.float32([300, 290, -300, -300, -300, -300])
    edits = LogitsProcessor(SamplingParams(logit_bias={0: -math.inf, 1: -math.inf}), [0], 1).edits()
    rows = [
        {"temperature": temperature, "uniform": 0.1, "edits": edits, "mask": [mask]} for mask in (0b111, 0b11, 0b10)
    ]
    chosen = sample_rows(open_back_end("reference"), logits, rows)["token_id"].tolist()
    assert chosen == [2, 0, 1]


@pytest.mark.parametrize(
    "rules",
    [
        TokenRules(begin_suppress_token_ids=[VOCAB_SIZE]),
        TokenRules(1, stop_token_ids=[-1]),
        TokenRules(sequence_biases={(1, VOCAB_SIZE): 1}),
        TokenRules(sequence_biases={(): 1}),
        TokenRules(sequence_biases={(1,): math.nan}),
    ],
)
def test_no_bad_rule_reaches_the_kernels(rules):
    with pytest.raises(RequestError, match="token_rules"):
        Limits(VOCAB_SIZE, 100, 100, False).check(Job(1, [1], 1, SamplingParams(rules=rules)))
