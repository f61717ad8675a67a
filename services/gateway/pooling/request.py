"""A request for embeddings or a rerank: it is cut into jobs, a few of which are on the workers at a time.

So a large batch is shared among the workers, loses little with one of them, and never fills a worker's queue.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import RequestError
from splitfire.services.gateway.observability import RequestTrace
from splitfire.services.gateway.output import Usage
from splitfire.services.gateway.params import Limits
from splitfire.services.gateway.pooling.inputs import Encoded, Inputs, encode_inputs
from splitfire.services.gateway.pooling.job import Part, PoolingJob
from splitfire.services.gateway.pooling.params import MAX_INPUTS, PoolingParams
from splitfire.services.gateway.request_state import RequestState, RequestStatus
from splitfire.services.gateway.sampling import check_count
from splitfire.services.gateway.tenants import Account
from splitfire.services.gateway.worker_job import CompletionStatus

if TYPE_CHECKING:
    from splitfire.services.gateway.pooling.model import PoolingModel

Floats = NDArray[np.float32]

# A job has at most this much, unless it is a single input.
JOB_TOKENS, _JOB_INPUTS = 1024, 64
# A request keeps jobs for this many steps on each worker, which then never waits for the gateway.
_STEPS_IN_FLIGHT = 3
# For admission, this many values of a result count as one token.
_VALUES_PER_TOKEN = 16
_GROUPS = itertools.count()


class PoolingRequest(RequestState):
    """One request, from its admission to its results."""

    model: "PoolingModel"

    def __init__(self, params: PoolingParams, model: "PoolingModel", account: Account) -> None:
        super().__init__(params.id, model, account)
        self.group = next(_GROUPS)
        self.deadline_s = params.deadline_s
        self.encoded = Encoded()
        self.values: Floats = np.empty((0, 0), np.float32)  # a row for each input: its vector, or its score
        self._params = params
        self._started: list[PoolingJob] = []
        self._waiting: deque[PoolingJob] = deque()
        self._unfinished = 0

    async def run(self, trace: RequestTrace) -> None:
        """Returns when `values` is complete. It raises RequestError, with the cheap checks first."""
        model, limits = self.model, self.model.workers.limits()
        inputs = self._checked_inputs(limits)
        self.encoded = await self.unless_aborted(model.encoder.call(inputs.chars, encode_inputs, inputs, limits))
        lengths, width = self.encoded.lengths, self._params.dimensions or model.spec.width
        model.admission.add_tokens(self, sum(lengths) + len(lengths) * (width // _VALUES_PER_TOKEN))
        self.account.start(sum(lengths))
        self.values = np.empty((len(lengths), width), np.float32)
        self._enter(RequestStatus.RUNNING)
        self._waiting += (PoolingJob(self, part, model.workers, trace.new_completion()) for part in _parts(lengths))
        self._unfinished = len(self._waiting)
        self._submit_more()
        while self.status is not RequestStatus.FINISHED:
            await self._wait()

    def ranking(self) -> list[tuple[int, float]]:
        """Returns the best documents' indices and scores, best first. An embedder's score is a cosine."""
        if self.model.spec.reranks:
            scores = self.values[:, 0]
        else:
            vectors = _normalised(self.values)
            scores = (vectors[1:] * vectors[0]).sum(axis=1, dtype=np.float64).astype(np.float32)
        order = np.argsort(-scores, kind="stable")[: self._params.top_n or None]
        return list(zip(order.tolist(), scores[order].tolist(), strict=True))

    def usage(self) -> Usage:
        return Usage(len(self.encoded.token_ids), 0, 0)

    def statuses(self) -> list[CompletionStatus]:
        """Returns one status for the whole request, which is running while a worker has a job of it."""
        if self.status is RequestStatus.FINISHED:
            return [CompletionStatus.FINISHED]
        on_worker = any(job.status is CompletionStatus.SUBMITTED for job in self._started)
        return [CompletionStatus.RUNNING if on_worker else CompletionStatus.QUEUED]

    def put(self, inputs: slice, values: bytes) -> None:
        """Takes a job's results."""
        self.values[inputs] = self._finished(np.frombuffer(values, "<f4").reshape(-1, self.model.spec.width))
        self._unfinished -= 1
        if self._unfinished:
            self._submit_more()
        else:
            self._enter(RequestStatus.FINISHED)
            self._wake()

    def close(self) -> None:
        super().close()
        self._started.clear()

    def _end_work(self) -> None:
        self._waiting.clear()
        for job in self._started:
            job.end()

    def _submit_more(self) -> None:
        self._started = [job for job in self._started if job.status is not CompletionStatus.FINISHED]
        most = _STEPS_IN_FLIGHT * max(self.model.workers.step_tokens // JOB_TOKENS, 1)
        while self._waiting and len(self._started) < most:
            self._started.append(job := self._waiting.popleft())
            job.retry()

    def _finished(self, pooled: Floats) -> Floats:
        """Applies what follows the model. No row depends on another, so the bits do not depend on the batch."""
        files, params = self.model.spec.files, self._params
        if params.use_activation and files.has_sigmoid:
            return np.asarray(np.exp(-np.logaddexp(0, -pooled.astype(np.float64))), np.float32)
        pooled = pooled[:, : params.dimensions]
        return _normalised(pooled) if params.use_activation and files.normalises else pooled

    def _checked_inputs(self, limits: Limits) -> Inputs:
        params, spec = self._params, self.model.spec
        if not params.inputs:
            raise RequestError(f"{params.field} must not be empty", field=params.field)
        check_count(params.field, params.inputs, MAX_INPUTS)
        if params.dimensions is not None and not 1 <= params.dimensions <= spec.width:
            message = f"dimensions must be from 1 to the model's {spec.width}, not {params.dimensions}"
            raise RequestError(message, field="dimensions")
        for name in ("top_n", "max_tokens_per_doc"):
            if getattr(params, name) < 0:
                raise RequestError(f"{name} must not be negative", field=name)
        kept = params.truncate_prompt_tokens
        limits.check_truncation(kept)
        return Inputs(
            params.inputs,
            params.field + "[{}]" * params.is_list,
            params.query,
            spec.reranks,
            self._prompt(),
            params.add_special_tokens,
            limits.context_tokens if kept == -1 else kept,
            params.truncation_side == "left",
            params.max_tokens_per_doc or None,
        )

    def _prompt(self) -> str:
        name, files = self._params.prompt_name, self.model.spec.files
        if name is None:
            return files.default_prompt
        if name not in files.prompts:
            known = ", ".join(map(repr, files.prompts)) or "none"
            raise RequestError(
                f"prompt_name is {name[:40]!r}, but the model's prompts are {known}", field="prompt_name"
            )
        if not all(isinstance(each, str) for each in self._params.inputs):
            raise RequestError("prompt_name needs texts: token ids are taken as they are", field="prompt_name")
        return files.prompts[name]


def _parts(lengths: Sequence[int]) -> Iterator[Part]:
    first = start = end = 0
    for index, length in enumerate(lengths):
        if index > first and (end + length - start > JOB_TOKENS or index - first == _JOB_INPUTS):
            yield Part(slice(first, index), slice(start, end))
            first, start = index, end
        end += length
    yield Part(slice(first, len(lengths)), slice(start, end))


def _normalised(rows: Floats) -> Floats:
    wide = rows.astype(np.float64)
    return np.asarray(wide / np.maximum(np.sqrt((wide * wide).sum(axis=1, keepdims=True)), 1e-12), np.float32)
