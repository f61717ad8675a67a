"""The kernel interface on Triton. Buffers are tensors on the device; the batch stays on the host."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Concatenate, ParamSpec, cast

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from splitfire.kernels.batch import Integers, Rows
from splitfire.kernels.cache import Bytes, Cache, KvCache, PageCopier, StateCache
from splitfire.kernels.collectives import ExpertSplit, Peers, Split, check_gathered
from splitfire.kernels.cuda import deltanet, encoder, latent, matmul, rowwise
from splitfire.kernels.cuda.attention import Attention, AttentionCall, PagedAttention
from splitfire.kernels.cuda.collectives import Collectives, DevicePeers
from splitfire.kernels.cuda.eager import AttentionLoad
from splitfire.kernels.cuda.encoding import LAYOUT_VERSION, Format, encode_stack, encoding_of
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.lora import DeviceLoraStack, Lora
from splitfire.kernels.cuda.pages import DeviceKvCache, DeviceStateCache, copier_of
from splitfire.kernels.cuda.program import TUNED_ROWS, CudaGraphs, Graphs, Program
from splitfire.kernels.cuda.sampler import TritonSampler
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.step import Picker, Step
from splitfire.kernels.cuda.tuning import problems
from splitfire.kernels.cuda.tuning.problems import Problem, Winners
from splitfire.kernels.cuda.tuning.tuner import Tuner, Tuning
from splitfire.kernels.deltanet import DeltaNetCall
from splitfire.kernels.encoder import Dense, LayerNorm, SegmentAttention
from splitfire.kernels.formats import Backend, Storage
from splitfire.kernels.interface import Matrix
from splitfire.kernels.latent import LatentCall
from splitfire.kernels.lora import LoraShape, LoraStack
from splitfire.kernels.matrices import Unencoded
from splitfire.kernels.shapes import SIGMOID, SILU, Activation, MatrixShape, Routing
from splitfire.kv.spec import KvShape, StateShape, Window

_Arguments = ParamSpec("_Arguments")


@dataclass
class _Pass:
    """A forward pass that is being launched, or only surveyed for its problems."""

    step: Step
    winners: Winners = lambda *_: None
    problems: list[Problem] | None = None
    has_collectives: bool = False
    attention: AttentionLoad = field(default_factory=AttentionLoad)
    experts: int = 0  # that the last router chose among


class TritonKernels:
    kv_dtype = "bfloat16"
    kv_value_bytes = 2

    def __init__(
        self,
        device: torch.device | str,
        packed: bool = True,
        attention: Attention | None = None,
        graphs: bool = True,
        batch_invariant: bool = True,
        pick: Picker | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        """Opens a device. On "cpu" the kernels run in Triton's interpreter, and on "meta" they are only recorded.

        With `tuning`, `capture` tunes the pass. Otherwise `pick` makes each choice, or the defaults run.
        """
        self.device, self.batch_invariant, self.pick = torch.device(device), batch_invariant, pick
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        kind = ""
        if self.device.type == "cuda":  # the compiler chooses the order of a norm's and a softmax's sums
            kind = "-{}-sm{}{}".format(triton.__version__, *torch.cuda.get_device_capability(self.device))
        self.name = f"triton{kind}" + (f"+{attention.name}" if attention else "")
        self.matrix_format = f"gpu-{LAYOUT_VERSION}-{'packed' if packed else 'dense'}"
        self.storage, self.launcher = Storage(Backend.GPU, packed), Launcher(self.device)
        self.reductions, self.reduction_bytes = "", 0
        self.launcher.enter()
        # One for each program: PyTorch cannot capture into a pool whose graphs have all been dropped.
        self.open_graphs: Callable[[], Graphs] | None = CudaGraphs if graphs and self.launcher.on_gpu else None
        self.tuner = Tuner(self.launcher, tuning, batch_invariant) if tuning else None
        self._attention = attention or PagedAttention()
        self._dense = encoder.DenseChains(self, self._run)
        self._collectives: Collectives | None = None
        self._most_heads = 0
        self._current = threading.local()  # `.value` is the pass that this thread is launching

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, 1, width, device=self.device)

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32, order="C")).to(self.device)

    def upload(self, values: NDArray[np.float32], out: Tensor) -> None:
        self.launcher.enter()
        staging = self.launcher.staging(out.numel(), torch.float32).view(out.shape)
        staging.numpy()[...] = values
        out.copy_(staging, non_blocking=True)

    def download(self, array: Tensor) -> NDArray[np.float32]:
        return array.to("cpu", copy=True).numpy()

    def encode(self, matrices: Iterable[Unencoded], shape: MatrixShape) -> Bytes:
        return encode_stack(matrices, shape, self.storage.packed)

    def matrix(self, encoded: Bytes | Tensor, shape: MatrixShape, whole_rows: int | None = None) -> Matrix:
        # Through DLPack, since from_numpy warns of a read-only mapping.
        data = encoded if isinstance(encoded, Tensor) else from_dlpack(encoded).to(self.device, copy=True)
        encoding = encoding_of(np.array([int(encoded[-1])], np.uint8))
        return Matrix(Stack.within(data, shape, encoding, whole_rows), shape)

    def lora_stacks(self, shapes: Sequence[LoraShape]) -> Sequence[LoraStack]:
        return [DeviceLoraStack(self.launcher, shape) for shape in shapes]

    def kv_cache(self, shape: KvShape, pages: int) -> KvCache:
        return DeviceKvCache.allocate(self.launcher, shape, pages)

    def state_cache(self, shape: StateShape, pages: int) -> StateCache:
        return DeviceStateCache.allocate(self.launcher, shape, pages)

    def copier(self, cache: Cache) -> PageCopier:
        return copier_of(cache)

    def embed(self, table: Matrix, token_ids: Integers, out: Rows, first_token: int = 0, scale: float = 1.0) -> None:
        self._run(matmul.embed, table.data, token_ids, out, first_token, scale)
        if (current := self._pass) and scale == 1 and (table.data.is_plain_bf16 or table.data.format is Format.PACKED):
            current.step.holds_bf16 = out

    def norm(
        self, x: Rows, weight: Tensor | None, eps: float, out: Rows, add: Rows | None = None, add_scale: float = 1.0
    ) -> None:
        self._run(rowwise.add_and_norm, x, add, add_scale, out, weight, eps)

    def add(self, x: Rows, delta: Rows, scale: float = 1.0) -> None:
        self._run(rowwise.add_and_norm, x, delta, scale, None, None, 0.0)

    def scale(self, x: Rows, factor: Tensor) -> None:
        self._run(rowwise.scale_or_cap, x, factor, 0.0)

    def soft_cap(self, x: Rows, cap: float) -> None:
        self._run(rowwise.scale_or_cap, x, None, cap)

    def linear(
        self, x: Rows, matrix: Matrix, out: Rows, bias: Tensor | None = None, activation: Activation = SILU
    ) -> None:
        self._run(self._solve, problems.Matmul(x, matrix.data, out, bias, activation))

    def lora_linear(
        self,
        x: Rows,
        matrix: Matrix,
        lora: LoraStack,
        sequence_slots: Integers,
        out: Rows,
        bias: Tensor | None = None,
        activation: Activation = SILU,
    ) -> None:
        assert isinstance(lora, DeviceLoraStack)
        self._run(self._solve, problems.Matmul(x, matrix.data, out, bias, activation, Lora(lora, sequence_slots)))

    def rope(self, x: Rows, table: Tensor, interleaved: bool, out: Rows) -> None:
        self._run(rowwise.rope, x, table, interleaved, out)

    def write_kv(self, cache: KvCache, layer: int, keys: Rows, values: Rows) -> None:
        self._run(rowwise.write_kv, cache, layer, keys, values)

    def attend(
        self,
        cache: KvCache,
        layer: int,
        queries: Rows,
        scale: float,
        out: Rows,
        window: Window | None = None,
        position_scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        call = AttentionCall(cache, layer, queries, scale, out, window, position_scales, sinks)
        self._run(self._attend, call, problems.Prefill(call, self._attention), problems.Decode(call, self._attention))

    def attend_latent(self, call: LatentCall) -> None:
        problem = problems.LatentPrefill(call)
        self._run(self._attend, latent.absorbed(call), problem, *problem.parts)

    def gated_deltanet(self, call: DeltaNetCall) -> None:
        if (current := self._pass) and current.step.surveying:
            current.attention.layers += 1
        self._run(deltanet.gated_deltanet, call)

    def gate(self, x: Rows, gates: Rows, activation: Activation = SIGMOID) -> None:
        self._run(rowwise.gate, x, gates, activation)

    def route(
        self, scores: Rows, routing: Routing, bias: Tensor | None, choices: Rows, expert_scales: Tensor | None = None
    ) -> None:
        if current := self._pass:
            current.experts = routing.experts
        self._run(rowwise.route, scores, routing, bias, choices, expert_scales)

    def experts(
        self,
        x: Rows,
        choices: Rows,
        up: Matrix,
        down: Matrix,
        weighs_input: bool,
        out: Rows,
        first_expert: int = 0,
        adds: bool = True,
        split: ExpertSplit | None = None,
        activation: Activation = SILU,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        stacks = matmul.Experts(
            up.data, down.data, weighs_input, first_expert, split, self._collectives, activation, biases
        )
        total = max(self._pass.experts if self._pass else 0, up.shape.count, choices.data.shape[2] // 2)
        self._run(self._solve, problems.RoutedExperts(x, choices, stacks, out, adds, total))

    def all_gather(self, x: Rows, columns: Split, reader: Matrix | None = None) -> None:
        if collectives := self._use_collectives():
            check_gathered(x, columns)
            # A matmul first rounds its inputs to bf16, unless it has to rotate them.
            dtype = torch.bfloat16 if reader and reader.data.factors is None else torch.float32
            self._run(collectives.all_gather, x, columns, dtype)

    def all_reduce(self, x: Rows) -> None:
        if collectives := self._use_collectives():
            holds_bf16 = self._pass is not None and self._pass.step.holds_bf16 is x
            dtype = torch.float32 if self.batch_invariant and not holds_bf16 else torch.bfloat16
            self._run(self._solve, problems.AllReduce(collectives, x, dtype, self.batch_invariant))

    def take_rows(self, x: Rows, indices: Integers, out: Rows) -> None:
        self._run(rowwise.take_rows, x, indices, out)

    def gather(
        self, table: Tensor, indices: Integers, out: Rows, adds: bool = False, weights: Rows | None = None
    ) -> None:
        self._run(encoder.gather, table, indices, out, adds, weights)

    def layer_norm(self, x: Rows, norm: LayerNorm, out: Rows) -> None:
        self._run(encoder.layer_norm, x, norm, out)

    def dense(
        self, x: Rows, layers: Sequence[Dense], out: Rows, norm: LayerNorm | None = None, adds: bool = False
    ) -> None:
        self._dense(x, layers, out, norm, adds)

    def attend_segments(self, call: SegmentAttention) -> None:
        self._run(encoder.attend_segments, call)

    def pool(self, x: Tensor, bounds: Integers, out: Rows, maximum: bool = False) -> None:
        self._run(encoder.pool, x, bounds, out, maximum)

    def join(self, peers: Peers, max_rows: int, width: int, most_heads: int = 0) -> None:
        self._most_heads = most_heads
        if peers.size > 1:
            self._collectives = Collectives(cast(DevicePeers, peers), max_rows, width, self.device)
            self.reductions = "nccl" if self.launcher.on_gpu else "gloo"
            self.reduction_bytes = self._collectives.size_bytes

    def progress(self) -> int:
        return self.launcher.progress()

    def capture(self, forward: Callable[[], None]) -> Program:
        """Tunes the forward pass, compiles it and captures its graphs. Peers call it together."""
        current = self._new_pass()
        if self.tuner:
            survey = self._new_pass()
            survey.problems = []
            self._launch(survey, forward)
            peers = self._collectives.peers if self._collectives and survey.has_collectives else None
            current.winners = self.tuner.tune(survey.problems, self.open_graphs, peers, alone=not self._collectives)
        surveyed_rows = () if self.batch_invariant else TUNED_ROWS  # a library may win at only some of them
        program = Program(current.step, partial(self._launch, current, forward), surveyed_rows)
        if not self.batch_invariant:
            program.skips_graphs = current.attention.outlasts_launches
        if self.open_graphs or self.device.type != "cpu":  # the interpreter has nothing to compile
            program.prepare(self.open_graphs() if self.open_graphs else None, self._attention.replayable)
        return program

    def sampler(self, slots: int) -> TritonSampler:
        return TritonSampler(self.launcher, self._run, slots)

    def rest(self) -> None:
        """Does nothing, since a GPU idles by itself."""

    def announce_prefill(self, has_prefill: bool) -> bool:
        return False  # it lends no cores

    def _run(
        self,
        operation: Callable[Concatenate[Step, _Arguments], None],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> None:
        """Adds an operation to the pass that is being launched. Outside one, it runs as a step of its own."""
        if current := self._pass:
            current.step.begin_operation()
            operation(current.step, *args, **kwargs)
        else:
            alone, forward = self._new_pass(), partial(self._run, operation, *args, **kwargs)
            Program(alone.step, partial(self._launch, alone, forward))()

    @property
    def _pass(self) -> _Pass | None:
        return getattr(self._current, "value", None)

    def _new_pass(self) -> _Pass:
        step = Step(self.launcher, self._most_heads)
        step.pick = self.pick
        return _Pass(step)

    def _launch(self, current: _Pass, forward: Callable[[], None]) -> None:
        self._current.value = current
        try:
            forward()
        finally:
            self._current.value = None

    def _solve(self, step: Step, *choices: Problem) -> None:
        """Launches an operation that has candidates, with its winners."""
        current = self._pass
        assert current
        if current.problems is not None:
            current.problems += choices
        problems.launch(step, choices, current.winners)

    def _use_collectives(self) -> Collectives | None:
        if current := self._pass:
            current.has_collectives = True
        return self._collectives

    def _attend(self, step: Step, call: AttentionCall, *choices: Problem) -> None:
        if step.surveying and (current := self._pass):
            current.attention.add(call, step.most_heads)
        self._solve(step, *choices)
        if self.launcher.on_gpu and not step.surveying and not torch.cuda.is_current_stream_capturing():
            self.launcher.mark()  # a long step shows progress layer by layer
