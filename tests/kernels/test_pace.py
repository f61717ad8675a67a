"""Pacing of decode beside prefill, on a made-up clock, and the shared page on which workers announce prefill."""

import os

import pytest

from splitfire.host import anonymous_memory
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.cpu.pace import SLOWDOWN, Pace
from support.native import BEST


class Clock:
    def __init__(self):
        self.pace, self.now_s = Pace(), 0.0

    def steps(self, count, step_s, decodes=4, contended=False):
        """Runs steps, and returns the wait after each."""
        waits = []
        for _ in range(count):
            waits.append(self.pace.wait_s(self.now_s + step_s, decodes, contended))
            self.now_s += step_s + waits[-1]
        return waits


@pytest.fixture
def clock():
    clock = Clock()
    assert not any(clock.steps(40, 10))
    return clock


def test_beside_prefill_a_step_is_stretched_to_the_pace_and_never_beyond(clock):
    assert clock.steps(5, 13, contended=True) == pytest.approx([10 * SLOWDOWN - 13] * 5)
    assert not any(clock.steps(5, 25, contended=True))
    assert not any(clock.steps(5, 10))


@pytest.mark.parametrize("decodes", [0, 1])
def test_our_own_prefill_or_fewer_sequences_are_not_held_to_the_old_pace(clock, decodes):
    assert not any(clock.steps(5, 1, decodes, contended=True))


def test_the_first_step_after_a_rest_does_not_wait(clock):
    clock.pace.interrupt()
    assert clock.steps(1, 1, contended=True) == [0]


def test_a_rest_forgets_the_pace_only_if_it_would_be_too_slow(clock):
    clock.pace.interrupt()
    assert clock.steps(3, 13, contended=True)[1:] == pytest.approx([10 * SLOWDOWN - 13] * 2)
    clock.pace.interrupt()
    assert not any(clock.steps(5, 4, contended=True))


def test_only_a_worker_in_prefill_slows_the_others():
    fd = anonymous_memory(4096, "board")
    ours, theirs = (NativeKernels(BEST, 1, True, fd, seat) for seat in (0, 1))
    os.close(fd)

    def seen(has_prefill):
        for kernels, announced in ((theirs, has_prefill), (ours, False)):
            kernels.rest()
            kernels.announce_prefill(announced)
            kernels.burn(1)
        return ours.announce_prefill(False)

    assert any(seen(True) for _ in range(10))  # a claim can expire while this process is descheduled
    assert not seen(False)
