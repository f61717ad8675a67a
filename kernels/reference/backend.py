"""Every operation, written for clarity. Its results depend on the batch, in the last bits."""

from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu, silu
from torch.utils.dlpack import from_dlpack

from splitfire.kernels.batch import Integers, Rows
from splitfire.kernels.cache import Bytes, Cache, KvCache, PageCopier, StateCache
from splitfire.kernels.collectives import ExpertSplit, Peers, Split
from splitfire.kernels.deltanet import DeltaNetCall
from splitfire.kernels.encoder import Dense, LayerNorm, SegmentAttention
from splitfire.kernels.formats import Backend, Storage
from splitfire.kernels.interface import Matrix
from splitfire.kernels.lora import LoraShape, LoraStack
from splitfire.kernels.matrices import Unencoded, checked
from splitfire.kernels.reference import encoder
from splitfire.kernels.reference.collectives import Collectives, take_columns
from splitfire.kernels.reference.deltanet import gated_deltanet
from splitfire.kernels.reference.integers import IntegerStack, encode_integers
from splitfire.kernels.reference.lora import ReferenceLoraStack
from splitfire.kernels.reference.pages import ReferenceCopier
from splitfire.kernels.reference.quantised import QuantisedStack, encode_quantised
from splitfire.kernels.reference.quantised_kv import dequantise_tokens, quantise_tokens
from splitfire.kernels.reference.sampler import ReferenceSampler
from splitfire.kernels.shapes import SIGMOID, SILU, Activation, MatrixShape, Routing
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape, StateShape, Window

_Arguments = ParamSpec("_Arguments")


def _counted(
    operation: Callable[Concatenate["ReferenceKernels", _Arguments], None],
) -> Callable[Concatenate["ReferenceKernels", _Arguments], None]:
    def run(kernels: "ReferenceKernels", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        operation(kernels, *args, **kwargs)
        kernels._progress += 1

    return run


class ReferenceKernels:
    name = "reference"
    matrix_format = "reference-2"
    storage = Storage(Backend.REFERENCE)
    batch_invariant = True  # it has no faster forms
    kv_dtype = "float32"
    kv_value_bytes = 4

    def __init__(self, threads: int | None = None) -> None:
        if threads:
            torch.set_num_threads(threads)
        self.reductions, self.reduction_bytes = "", 0
        self._collectives: Collectives | None = None
        self._progress = 0

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, 1, width)

    def constant(self, values: NDArray[np.float32]) -> Tensor:
        return torch.tensor(values)

    def upload(self, values: NDArray[np.float32], out: Tensor) -> None:
        out.numpy()[...] = values

    def download(self, array: Tensor) -> NDArray[np.float32]:
        return np.array(array.numpy())

    def encode(self, matrices: Iterable[Unencoded], shape: MatrixShape) -> Bytes:
        if shape.integers:
            return encode_integers(matrices, shape)
        if shape.quantisation:
            return encode_quantised(matrices, shape, shape.quantisation)
        stack = np.empty((shape.count, shape.rows, shape.inputs), np.float32)
        for index, matrix in enumerate(checked(matrices, shape)):
            stack[index] = np.asarray(matrix)
        return stack.reshape(-1).view(np.uint8)

    def matrix(self, encoded: Bytes, shape: MatrixShape, whole_rows: int | None = None) -> Matrix:
        if shape.integers:
            return Matrix(IntegerStack(encoded, shape, shape.integers), shape)
        # Through DLPack, since from_numpy warns of a read-only mapping.
        if shape.quantisation:
            return Matrix(QuantisedStack(from_dlpack(encoded), shape, shape.quantisation), shape)
        return Matrix(from_dlpack(encoded.view(np.float32)).view(shape.count, shape.rows, shape.inputs), shape)

    def lora_stacks(self, shapes: Sequence[LoraShape]) -> Sequence[LoraStack]:
        return [ReferenceLoraStack(shape) for shape in shapes]

    def kv_cache(self, shape: KvShape, pages: int) -> KvCache:
        size = (pages, shape.layers, shape.heads, BLOCK_TOKENS, shape.token_bytes(self.kv_value_bytes))
        memory = torch.empty(size, dtype=torch.uint8)
        return KvCache(memory if shape.is_quantised else memory.view(torch.float32), shape)

    def state_cache(self, shape: StateShape, pages: int) -> StateCache:
        return StateCache(torch.empty(pages, shape.layers, shape.heads, shape.values), shape)

    def copier(self, cache: Cache) -> PageCopier:
        return ReferenceCopier(cache)

    @_counted
    def embed(self, table: Matrix, token_ids: Integers, out: Rows, first_token: int = 0, scale: float = 1.0) -> None:
        rows = _indices(token_ids, out) - first_token
        ours = (rows >= 0) & (rows < table.shape.outputs)
        _live(out).zero_()[ours, 0] = table.data[0][rows[ours]] * scale

    @_counted
    def norm(
        self, x: Rows, weight: Tensor | None, eps: float, out: Rows, add: Rows | None = None, add_scale: float = 1.0
    ) -> None:
        if add is not None:
            self.add(x, add, add_scale)
        values = _live(x)
        normed = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
        _live(out).copy_(normed if weight is None else normed * weight)

    @_counted
    def add(self, x: Rows, delta: Rows, scale: float = 1.0) -> None:
        _live(x).add_(_live(delta) * scale)

    @_counted
    def scale(self, x: Rows, factor: Tensor) -> None:
        _live(x).mul_(factor)

    @_counted
    def soft_cap(self, x: Rows, cap: float) -> None:
        values = _live(x)
        values.copy_(torch.where(values.isfinite(), cap * torch.tanh(values / cap), torch.nan))

    @_counted
    def linear(
        self, x: Rows, matrix: Matrix, out: Rows, bias: Tensor | None = None, activation: Activation = SILU
    ) -> None:
        for head in range(matrix.shape.count):
            _live(out)[:, head] = _matmul(_live(x)[:, head], matrix, head, bias, activation)

    @_counted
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
        assert isinstance(lora, ReferenceLoraStack)
        inputs, row_slots = _live(x)[:, 0], torch.from_numpy(sequence_slots)[_indices(x.row_set.sequences, x)]
        _live(out)[:, 0] = _matmul(inputs, matrix, 0, bias, activation, lora.terms(inputs, row_slots))

    @_counted
    def rope(self, x: Rows, table: Tensor, interleaved: bool, out: Rows) -> None:
        cos, sin = table[_indices(x.row_set.positions, x), None].chunk(2, -1)
        half = cos.shape[-1]
        first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
        a, b = _live(x)[..., first], _live(x)[..., second]
        _live(out)[..., first], _live(out)[..., second] = a * cos - b * sin, b * cos + a * sin

    @_counted
    def write_kv(self, cache: KvCache, layer: int, keys: Rows, values: Rows) -> None:
        positions, sequences = _indices(keys.row_set.positions, keys), _indices(keys.row_set.sequences, keys)
        pages = torch.from_numpy(keys.row_set.page_tables)[sequences, positions // BLOCK_TOKENS]
        stored = _live(keys) if cache.shape.values_in_keys else torch.cat((_live(keys), _live(values)), -1)
        if cache.shape.is_quantised:
            stored = quantise_tokens(stored, cache.shape)
        cache.data[:, layer][pages, :, positions % BLOCK_TOKENS] = stored

    @_counted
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
        shape, row_set = cache.shape, queries.row_set
        sequences = _indices(row_set.sequences, queries)
        for sequence in set(sequences.tolist()):
            rows = sequences == sequence
            positions = _indices(row_set.positions, queries)[rows]
            firsts = torch.tensor([window.first_visible(each) if window else 0 for each in positions.tolist()])
            seen = torch.arange(int(firsts[0]), int(positions[-1]) + 1)
            pages = torch.from_numpy(row_set.page_tables[sequence])[seen // BLOCK_TOKENS]
            stored = cache.data[:, layer][pages, :, seen % BLOCK_TOKENS].transpose(0, 1)  # [kv head, token, width]
            if shape.is_quantised:
                stored = dequantise_tokens(stored, shape)
            keys = stored[..., : shape.key_dim]
            values = stored[..., : shape.value_dim] if shape.values_in_keys else stored[..., shape.key_dim :]

            scaled = _live(queries)[rows] * scale
            if position_scales is not None:
                scaled = scaled * position_scales[positions, None, None]
            scores = torch.einsum("qhgw,htw->hgqt", torch.unflatten(scaled, 1, (shape.heads, -1)), keys)
            visible = (seen >= firsts[:, None]) & (seen <= positions[:, None])
            scores = scores.masked_fill(~visible, -torch.inf)
            if sinks is not None:
                scores = torch.cat((scores, sinks.view(shape.heads, -1, 1, 1).expand(-1, -1, len(positions), 1)), -1)
            weights = scores.softmax(-1)[..., : len(seen)]
            _live(out)[rows] = torch.einsum("hgqt,htw->qhgw", weights, values).flatten(1, 2)

    @_counted
    def gated_deltanet(self, call: DeltaNetCall) -> None:
        gated_deltanet(call)

    @_counted
    def gate(self, x: Rows, gates: Rows, activation: Activation = SIGMOID) -> None:
        _live(x).copy_(_gated(_live(gates), _live(x), activation))

    @_counted
    def route(
        self, scores: Rows, routing: Routing, bias: Tensor | None, choices: Rows, expert_scales: Tensor | None = None
    ) -> None:
        logits = _live(scores)[:, 0]
        shares = logits.softmax(-1) if routing.softmax else logits.sigmoid()
        # Without a bias the logits rank the experts, since large ones have equal sigmoids.
        ranks = torch.unflatten(logits if bias is None else shares + bias, 1, (routing.groups, -1))
        if routing.top_groups < routing.groups:
            worst = ranks.topk(2).values.sum(-1).topk(routing.groups - routing.top_groups, largest=False).indices
            ranks = ranks.scatter(1, worst[..., None].expand(-1, -1, ranks.shape[-1]), -torch.inf)
        chosen = ranks.flatten(1).topk(routing.top_k).indices
        weights = shares.gather(1, chosen)
        if routing.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * routing.scale
        if expert_scales is not None:
            weights = weights * expert_scales[chosen]
        _live(choices)[:, 0] = torch.cat((chosen, weights), -1)

    @_counted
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
        up_bias, down_bias = biases or (None, None)
        chosen, weights = _live(choices)[:, 0].chunk(2, -1)
        peers, total = self._collectives, _live(out)[:, 0]
        if peers and split:
            total = take_columns(total, split.outputs[peers.rank])
            first_expert = split.parts[peers.rank].start if split.expert_parallel else 0
        if not adds:
            total.zero_()
        for expert in sorted(set(chosen.int().flatten().tolist())):
            rows, slots = torch.where(chosen == expert)
            weight, index = weights[rows, slots, None], expert - first_expert
            before, after = (weight, 1) if weighs_input else (1, weight)
            result = torch.zeros(len(rows), down.shape.outputs)
            if 0 <= index < up.shape.count:
                gated = _matmul(_live(x)[rows, 0] * before, up, index, up_bias, activation)
                if peers and split and not split.expert_parallel:
                    own, gated = gated, torch.empty(len(rows), down.shape.inputs)
                    take_columns(gated, split.parts[peers.rank]).copy_(own)
                    peers.all_gather(gated, split.parts)
                result = _matmul(gated, down, index, down_bias)
            if peers and split and split.expert_parallel:
                result = peers.reduce_scatter(result, split.outputs)  # all ranks but one add zeros
            total[rows] += result * after

    def all_gather(self, x: Rows, columns: Split, reader: Matrix | None = None) -> None:
        if self._collectives:
            self._collectives.all_gather(_live(x)[:, 0], columns)

    def all_reduce(self, x: Rows) -> None:
        if self._collectives:
            self._collectives.all_reduce(_live(x)[:, 0])

    @_counted
    def take_rows(self, x: Rows, indices: Integers, out: Rows) -> None:
        _live(out).copy_(x.data[_indices(indices, out)])

    @_counted
    def gather(
        self, table: Tensor, indices: Integers, out: Rows, adds: bool = False, weights: Rows | None = None
    ) -> None:
        encoder.gather(table, _indices(indices, out), _live(out), adds, _live(weights) if weights else None)

    @_counted
    def layer_norm(self, x: Rows, norm: LayerNorm, out: Rows) -> None:
        _live(out).copy_(encoder.layer_norm(_live(x), norm))

    @_counted
    def dense(
        self, x: Rows, layers: Sequence[Dense], out: Rows, norm: LayerNorm | None = None, adds: bool = False
    ) -> None:
        result = encoder.dense(encoder.layer_norm(_live(x), norm) if norm else _live(x), layers)
        _live(out).copy_(_live(out) + result if adds else result)

    @_counted
    def attend_segments(self, call: SegmentAttention) -> None:
        encoder.attend_segments(call)

    @_counted
    def pool(self, x: Tensor, bounds: Integers, out: Rows, maximum: bool = False) -> None:
        for row, (first, end) in enumerate(_indices(bounds, out).tolist()):
            out.data[row] = x[first:end].amax(0) if maximum else x[first:end].mean(0)

    def join(self, peers: Peers, max_rows: int, width: int, most_heads: int = 0) -> None:
        if peers.size > 1:
            self._collectives = Collectives(peers, max_rows, width)
            self.reductions, self.reduction_bytes = "gloo", self._collectives.size_bytes

    def progress(self) -> int:
        return self._progress

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return forward

    def sampler(self, slots: int) -> ReferenceSampler:
        return ReferenceSampler(slots)

    def rest(self) -> None:
        """PyTorch's threads sleep by themselves."""

    def announce_prefill(self, has_prefill: bool) -> bool:
        return False  # it lends no cores


def _live(rows: Rows) -> Tensor:
    live: Tensor = rows.data[: rows.row_set.count[0]]
    return live


def _indices(values: Integers, rows: Rows) -> Tensor:
    return torch.from_numpy(values[: rows.row_set.count[0]]).long()


def _matmul(
    x: Tensor,
    matrix: Matrix,
    index: int,
    bias: Tensor | None,
    activation: Activation = SILU,
    terms: Tensor | None = None,
) -> Tensor:
    own_bias = None if bias is None else bias.view(matrix.shape.count, -1)[index]
    result = torch.nn.functional.linear(x, matrix.data[index], own_bias)
    if terms is not None:
        result += terms
    if not matrix.shape.gated:
        return result
    gate, rest = result.chunk(2, -1)
    return _gated(gate, rest, activation)


def _gated(gate: Tensor, values: Tensor, activation: Activation) -> Tensor:
    match activation.kind:
        case "silu":
            return silu(gate) * values
        case "gelu_tanh":
            return gelu(gate, approximate="tanh") * values
        case "clamped_swiglu":
            gate, values = gate.clamp(max=activation.limit), values.clamp(-activation.limit, activation.limit)
            return gate * (gate * activation.alpha).sigmoid() * (values + 1)
        case "sigmoid":
            return gate.sigmoid() * values
