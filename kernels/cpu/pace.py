"""Paces decode while another worker runs prefill on the same cores, and so lends that worker the time saved.

Decode waits for memory, so on half of the cores it keeps most of its speed, while prefill loses half of its own.
"""

from collections import deque
from statistics import median

SLOWDOWN = 1.8  # the most that pacing makes of the uncontended inter-token latency (ITL)
_BASELINE_STEPS = 31
_MUCH_SHORTER = 0.8


class Pace:
    """Measures the uncontended ITL, and under contention stretches each decode step to SLOWDOWN times its median."""

    def __init__(self) -> None:
        self._itls_s: deque[float] = deque(maxlen=_BASELINE_STEPS)  # uncontended
        self._decodes = 0  # the number of sequences that those were measured with
        self._last_end_s: float | None = None
        self._rested = False  # since the last ITL was measured

    def interrupt(self) -> None:
        """Notes that the next step does not follow on from the last."""
        self._last_end_s = None
        self._rested = True

    def wait_s(self, now_s: float, decodes: int, contended: bool, drafts: int = 0) -> float:
        """Returns how long to hold back the tokens of a step that decoded `decodes` sequences. Pass 0 for prefill."""
        if decodes < self._decodes:
            self._itls_s.clear()  # they are too long now; after growth they are too short, which is safe
            self._last_end_s = None
        last_end_s, self._last_end_s = self._last_end_s, now_s if decodes else None
        if last_end_s is None:
            self._decodes = min(self._decodes, decodes)
            return 0
        if self._rested and self._itls_s and now_s - last_end_s < _MUCH_SHORTER * median(self._itls_s):
            self._itls_s.clear()  # they are those of other sequences, with longer contexts
        self._rested = False
        if not contended:
            self._decodes = decodes
            if drafts <= decodes:  # or the short steps after a run of long drafts would be held to its pace
                self._itls_s.append(now_s - last_end_s)
            return 0
        if len(self._itls_s) < _BASELINE_STEPS // 2:
            return 0
        self._last_end_s = max(now_s, last_end_s + SLOWDOWN * median(self._itls_s))
        return self._last_end_s - now_s
