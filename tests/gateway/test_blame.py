"""What counts as evidence against a request, and against a worker."""

from types import SimpleNamespace

import pytest

from splitfire.services.gateway.blame import Blame
from splitfire.services.gateway.identity import ModelIdentity, incompatibility
from splitfire.services.gateway.link import Loss
from splitfire.v1.worker_pb2 import DescribeResponse


def after_losses(workers, alone=True, broke=True, answering=None):
    """`answering` is the process that has since answered at the workers' address."""
    blame = Blame()
    for worker in workers:
        link = SimpleNamespace(description=DescribeResponse(instance_id=answering or worker))
        blame.record(Loss(link, worker, broke), alone)
    return blame


def test_only_repeated_deaths_while_alone_convict():
    three = [b"a", b"b", b"c"]
    assert after_losses(three).guilty and not after_losses(three[:2]).guilty
    assert not after_losses([b"a"] * 9).suspect
    shared = after_losses([bytes([n]) for n in range(50)], alone=False)
    assert shared.suspect and not shared.guilty
    assert not after_losses(three, broke=False).suspect
    assert after_losses(three, broke=False, answering=b"restarted").guilty


def test_a_worker_that_lives_and_a_prompt_that_advances_acquit():
    blame = after_losses([b"a", b"b", b"c"])
    blame.acquit({b"b"})
    assert blame.suspect and not blame.guilty
    blame = after_losses([b"a", b"b", b"c"])
    blame.note_stored(0)
    assert blame.guilty
    blame.note_stored(32)
    assert blame.suspect and not blame.guilty


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vocab_size": 9}, "vocab_size (9, not 8)"),
        ({"weights_digest": "x"}, "weights (x, not w)"),
        ({"role": "prefill"}, "listed as decode"),
        ({"cache_root": b"another release"}, None),
        ({"vocabulary_digest": "other"}, "tokeniser"),
        ({"vocabulary_digest": ""}, "no tokeniser"),
    ],
)
def test_a_worker_that_differs_is_refused_by_name(change, cause):
    fields = {"role": "decode", "config_digest": "c", "weights_digest": "w", "vocab_size": 8}
    fields["vocabulary_digest"], model = "v", ModelIdentity("model", "c", "v")
    refusal = incompatibility(DescribeResponse(**fields | change), "decode", model, DescribeResponse(**fields))
    assert cause in refusal if cause else refusal is None
