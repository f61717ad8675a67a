"""Slows streams to a steady pace while prompts are read on the same cores, and so lends those the time that is saved.

Decode waits for memory, so on half of the cores it keeps most of its speed, while prefill loses half of its own.
"""

from collections import deque
from statistics import median

SLOWDOWN = 1.8  # the most that pacing makes of the calm gap between tokens
_CALM_STEPS = 31
_MUCH_SHORTER = 0.8


class Pace:
    def __init__(self) -> None:
        self._calm_gaps_s: deque[float] = deque(maxlen=_CALM_STEPS)
        self._streams = 0  # how many those gaps were measured with
        self._last_end_s: float | None = None
        self._rested = False  # since the last gap

    def interrupt(self) -> None:
        """The next step does not follow on from the last."""
        self._last_end_s = None
        self._rested = True

    def wait_s(self, now_s: float, streams: int, contended: bool, drafts: int = 0) -> float:
        """How long to hold back the tokens of a step that decoded these streams. A step with prompts has 0 streams."""
        if streams < self._streams:
            self._calm_gaps_s.clear()  # they are too long now; after growth they are too short, which is safe
            self._last_end_s = None
        last_end_s, self._last_end_s = self._last_end_s, now_s if streams else None
        if last_end_s is None:
            self._streams = min(self._streams, streams)
            return 0
        if self._rested and self._calm_gaps_s and now_s - last_end_s < _MUCH_SHORTER * median(self._calm_gaps_s):
            self._calm_gaps_s.clear()  # they are those of other streams, with longer contexts
        self._rested = False
        if not contended:
            self._streams = streams
            if drafts <= streams:  # or the short steps after a run of long drafts would be held to its pace
                self._calm_gaps_s.append(now_s - last_end_s)
            return 0
        if len(self._calm_gaps_s) < _CALM_STEPS // 2:
            return 0
        self._last_end_s = max(now_s, last_end_s + SLOWDOWN * median(self._calm_gaps_s))
        return self._last_end_s - now_s
