"""Starts kernels on a GPU, runs them in Triton's interpreter, or only notes them down."""

import copy
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from splitfire.errors import ConfigError
from splitfire.kernels.cuda.jit.numbers import INTERPRETED

Dropped = frozenset[tuple[str, str]]  # each is the name of a choice, and that of one of its candidates

_interpreter_lock = threading.Lock()  # the interpreter keeps its state in globals


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # the kernel's constants, and the compiler's settings


class Launcher:
    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu":
            _open_interpreter()
        self.device, self.on_gpu = device, device.type == "cuda"
        self.generation, self.shared_bytes = 9, 227 << 10  # sm_90, and the shared memory that it gives one program
        if self.on_gpu:
            found: Any = torch.cuda.get_device_properties(device)
            self.generation, self.shared_bytes = found.major, found.shared_memory_per_block_optin
        self.dropped: Dropped = frozenset()  # which failed a check against the reference
        self.recorded: list[Launch] = []  # on the meta device
        self._progress, self._waiting_since_s = 0, 0.0
        self._pending: deque[tuple[torch.cuda.Event, float]] = deque()  # each with its patience
        self._lock = threading.Lock()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Left to itself, the compiler would fuse a product into a sum in one kernel and not in its twin.
        options["enable_fp_fusion"] = False
        if self.on_gpu:
            kernel[grid](*arguments, **options)
        elif self.device.type == "meta":
            self.recorded.append(Launch(kernel, grid, arguments, options))
        else:
            with _interpreter_lock, np.errstate(all="ignore"):
                kernel[grid](*arguments, **options)
                self._progress += 1

    def without(self, dropped: Dropped) -> "Launcher":
        """Returns a twin whose operations avoid these candidates too."""
        twin = copy.copy(self)
        twin.dropped |= dropped
        return twin

    def enter(self) -> None:
        """Makes this the calling thread's current device, on which Triton launches."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)

    def staging(self, size: int, dtype: torch.dtype) -> Tensor:
        """Returns pinned memory for a copy that does not block. PyTorch reuses it only once that copy is over."""
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=self.on_gpu)

    def wait(self) -> None:
        """Returns once all that was launched has run, or raises its error."""
        if self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()

    def mark(self, patience_s: float = 0.0) -> torch.cuda.Event | None:
        """Records an event after all that was launched so far. Do not call it while a graph is being captured.

        For `patience_s` after the event before it, waiting for this one counts as progress.
        """
        if not self.on_gpu:
            return None
        # A thread that waits for a blocking event sleeps, and does not spin.
        event = torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]
        self.progress()
        self._pending.append((event, patience_s))
        return event  # type: ignore[no-any-return]

    def progress(self) -> int:
        with self._lock:
            now_s, before = time.monotonic(), self._progress
            while self._pending and self._pending[0][0].query():  # type: ignore[no-untyped-call]
                self._pending.popleft()
                self._progress += 1
            if self._progress > before or not self._pending:
                self._waiting_since_s = now_s
            elif now_s - self._waiting_since_s < self._pending[0][1]:
                self._progress += 1
            return self._progress


def _open_interpreter() -> None:
    if not INTERPRETED.value:
        raise ConfigError("the Triton kernels need a GPU, or TRITON_INTERPRET=1")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise ConfigError(
            f"the interpreter of Triton {triton.__version__} fails on numpy {np.__version__}: pip install 'numpy<2.4'"
        )
    from triton.runtime.interpreter import interpreter_builder as builder

    # It would look for an overflow in each sum of integers, and then drop the answer.
    builder.options = replace(builder.options, sanitize_overflow=False)
