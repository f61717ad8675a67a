"""The decoder on the reference kernels, against `transformers`."""

import numpy as np
import pytest

from splitfire.kernels.reference.backend import ReferenceKernels
from support.models import NAMES, log_softmax, oracle_logprobs, random_tokens, save_random_model
from support.shards import logits_in_chunks, open_whole


@pytest.mark.parametrize("name", NAMES)
def test_every_family_matches_transformers(name, tmp_path):
    folder, tokens = save_random_model(name, tmp_path), random_tokens(150)
    logits = logits_in_chunks(open_whole(folder, ReferenceKernels(1)), tokens, [37, 1, 1, 64])
    np.testing.assert_allclose(log_softmax(logits), oracle_logprobs(folder, tokens), atol=1e-3)
