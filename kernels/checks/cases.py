"""The checks. Each runs one operation and gives its results; those that others rely on come first."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from splitfire.config import KvCacheDtype
from splitfire.kernels.batch import STATE_SNAPSHOT, STATE_SOURCE, STATE_TARGET, DeviceArray, RowSet
from splitfire.kernels.cache import KvCache
from splitfire.kernels.checks import encoder
from splitfire.kernels.checks.rig import Floats, Rig, batch_of, noise, read
from splitfire.kernels.deltanet import DeltaNetHead
from splitfire.kernels.formats import format_name
from splitfire.kernels.integers import GGUF_FORMATS, INT8, INTEGER_FORMATS
from splitfire.kernels.sampler import LOGIT_EDIT, PLACEHOLDER, SAMPLING_ROW, SamplingMetadata, sampling_row
from splitfire.kernels.shapes import GELU_TANH, MXFP4, SILU, Activation, MatrixShape, Quantisation, Routing
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape, StateShape, Window

INT4, FP8 = Quantisation("int4", 32, scale_bits=16), Quantisation("fp8", 64, 64)
GROUPED, WIDE = KvShape(2, 2, 32, 32, False), KvShape(2, 2, 128, 128, False)
LATENT, WIDE_LATENT = KvShape(2, 1, 80, 64, True), KvShape(2, 1, 576, 512, True)
ROUNDED = 0.04  # for operations that may round their inputs to bf16
_SHORT_RUNS = (range(65, 70), range(8, 9))  # a GPU has one kernel for prefill, and another for decode


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Rig], Floats]
    tolerance: float = 1e-4  # of a result's size plus that of a typical one
    quick: bool = True
    kv_dtype: KvCacheDtype | None = None  # if set, only a worker with this KV cache runs it at its start
    needs_encoder: bool = False  # if set, only a worker with a vision tower or a text encoder does


class ModelMatrix(NamedTuple):
    shape: MatrixShape
    dtype: Any  # of its weights, unless they are quantised
    is_routed: bool  # it is a stack of experts


def _rows(count: int) -> RowSet:
    return batch_of([range(5, 5 + count)]).tokens


def _embed(rig: Rig) -> Floats:
    batch = batch_of([range(4)])
    batch.token_ids[:] = 73, 3, 10, 41
    out = rig.empty(batch.tokens, 128)
    rig.kernels.embed(rig.matrix(1, MatrixShape(64, 128)), batch.token_ids, out, first_token=10, scale=3)
    return read(out)


def _norm(rig: Rig, width: int = 72) -> Floats:
    rows = _rows(3)
    x, out = rig.noisy(1, rows, width), rig.empty(rows, width)
    rig.kernels.norm(x, rig.constant(noise(2, width)), 0.01, out, rig.noisy(3, rows, width), 0.5)
    rig.kernels.norm(x.heads(2), None, 0.01, x.heads(2))
    return np.stack((read(x), read(out)))


def _add(rig: Rig) -> Floats:
    x = rig.noisy(1, _rows(3), 72)
    rig.kernels.add(x, rig.noisy(2, x.row_set, 72), 0.25)
    return read(x)


def _scale(rig: Rig) -> Floats:
    x = rig.noisy(1, _rows(3), 72)
    rig.kernels.scale(x, rig.constant(np.array([0.3])))
    return read(x)


def _soft_cap(rig: Rig) -> Floats:
    x = rig.noisy(1, _rows(3), 72)
    rig.kernels.soft_cap(x, 1.5)
    return read(x)


def _linear(shape: MatrixShape, count: int, rig: Rig, dtype: Any = bfloat16, activation: Activation = SILU) -> Floats:
    rows = _rows(count)
    out, bias = rig.empty(rows, shape.outputs, shape.count), rig.constant(noise(3, shape.rows))
    x, matrix = rig.noisy(1, rows, shape.inputs, shape.count), rig.matrix(2, shape, dtype)
    rig.kernels.linear(x, matrix, out, bias if shape.count == 1 else None, activation)
    return read(out)


def _rope(rig: Rig) -> Floats:
    x, table = rig.noisy(1, _rows(3), 32, 2), rig.constant(noise(2, 8, 32))
    out = rig.empty(x.row_set, 32, 2)
    rig.kernels.rope(x, table, True, out)
    rig.kernels.rope(x, table, False, x)
    return np.stack((read(x), read(out)))


def _written(rig: Rig, shape: KvShape, lengths: list[int]) -> KvCache:
    rows = batch_of([range(length) for length in lengths]).tokens
    cache, keys = rig.kernels.kv_cache(shape, rows.page_tables.size), rig.noisy(1, rows, shape.key_dim, shape.heads)
    values = keys.columns(0, shape.value_dim)
    if not shape.values_in_keys:
        values = rig.noisy(2, rows, shape.value_dim, shape.heads)
    rig.kernels.write_kv(cache, shape.layers - 1, keys, values)
    return cache


def _exported(rig: Rig, cache: KvCache, page: int, tokens: int) -> Floats:
    shape = cache.shape
    block = np.zeros((shape.layers * shape.heads, tokens * shape.stored_dim), rig.kernels.kv_dtype)
    rig.kernels.copier(cache).export_page(page, tokens, block.view(np.uint8))
    return block.astype(np.float32)


def _copy_pages(rig: Rig) -> Floats:
    cache, block = rig.kernels.kv_cache(GROUPED, 2), noise(1, 4, 3 * 64).astype(rig.kernels.kv_dtype)
    rig.kernels.copier(cache).import_page(1, 3, block.view(np.uint8))
    return _exported(rig, cache, 1, 3)


def _write_kv(rig: Rig) -> Floats:
    return _exported(rig, _written(rig, GROUPED, [BLOCK_TOKENS + 3]), 1, 3)[GROUPED.heads :]


def _quantised_bytes(shape: KvShape, rig: Rig) -> Floats:
    """Returns the stored bytes of some tokens that were written, exported and imported again."""
    copier, blocks = rig.kernels.copier(_written(rig, shape, [BLOCK_TOKENS + 5])), []
    for page in (1, 0):
        blocks.append(np.zeros((shape.layers * shape.heads, 5 * shape.token_bytes(1)), np.uint8))
        copier.export_page(page, 5, blocks[-1])
        copier.import_page(0, 5, blocks[0])
    return np.stack(blocks)[:, -shape.heads :].astype(np.float32)


def _attend(
    shape: KvShape,
    rig: Rig,
    runs: tuple[range, ...] = _SHORT_RUNS,
    window: Window | None = None,
    has_sinks: bool = False,
) -> Floats:
    cache, rows = _written(rig, shape, [run.stop for run in runs]), batch_of(runs).tokens
    queries, out = rig.noisy(3, rows, shape.key_dim, 4), rig.empty(rows, shape.value_dim, 4)
    scales = rig.constant(1 + noise(4, runs[0].stop) / 8) if window else None
    sinks = rig.constant(4 + noise(5, 4)) if has_sinks else None
    rig.kernels.attend(cache, shape.layers - 1, queries, shape.key_dim**-0.5, out, window, scales, sinks)
    return read(out)


def _gated_deltanet(head: DeltaNetHead, tokens: int, rig: Rig) -> Floats:
    """Runs a prefill with a snapshot, then two decode steps of it and of a fork from the snapshot, with a draft."""
    cache, results = rig.kernels.state_cache(StateShape(1, 1, head.state_values), 2), []
    prefill, decode = batch_of([range(tokens)]), batch_of([range(1), range(2)])
    prefill.state_pages[1, STATE_SNAPSHOT], prefill.state_pages[-1, STATE_TARGET] = 1, 0
    decode.state_pages[:2, STATE_SOURCE] = decode.state_pages[:2, STATE_TARGET] = 0, 1
    for seed, batch in enumerate((prefill, decode, decode)):
        inputs = rig.noisy(seed, batch.tokens, head.channels + head.value_heads * (head.value_dim + 2))
        call = rig.deltanet_call(head, cache, batch, inputs)
        rig.kernels.gated_deltanet(call)
        results.append(read(call.out))
    return np.concatenate(results)


def _gate(rig: Rig) -> Floats:
    x = rig.noisy(1, _rows(3), 40, 2)
    rig.kernels.gate(x, rig.noisy(2, x.row_set, 40, 2))
    rig.kernels.gate(x, rig.noisy(3, x.row_set, 1, 2))
    rig.kernels.gate(x, rig.noisy(4, x.row_set, 40, 2), GELU_TANH)
    return read(x)


def _route(routing: Routing, rig: Rig, has_scales: bool = False) -> Floats:
    rows, experts = _rows(3), routing.experts
    scores = noise(1, 3, 1, experts) + np.arange(experts, dtype=np.float32) / 1024  # so that none are equal
    choices, bias = rig.empty(rows, 2 * routing.top_k), rig.constant(noise(2, experts) / 8)
    scales = rig.constant(3 + noise(3, experts)) if has_scales else None
    rig.kernels.route(rig.holding(rows, scores), routing, bias if routing.biased else None, choices, scales)
    chosen, weights = np.split(read(choices)[:, 0], 2, axis=1)
    return np.asarray(((chosen[..., None] == np.arange(experts)) * weights[..., None]).sum(1))  # in any order


def _experts(
    like: MatrixShape, count: int, rig: Rig, weighs_input: bool = False, clamped: bool = False, dtype: Any = bfloat16
) -> Floats:
    """Runs three experts whose first matrices have the sizes of `like`, and both its format."""
    rows, numbers = _rows(count), np.arange(count)[:, None]
    choices = np.hstack((numbers % 4, (numbers + 2) % 4, 1 + noise(1, count, 2) / 4)).astype(np.float32)
    up = rig.matrix(2, replace(like, count=3, gated=True), dtype)
    down = rig.matrix(3, replace(like, outputs=128, inputs=like.outputs, count=3, gated=False), dtype)
    x, out = rig.noisy(4, rows, like.inputs), rig.noisy(5, rows, 128)
    activation = Activation("clamped_swiglu", 1.702, 1.5) if clamped else SILU
    biases = (rig.constant(noise(6, 3 * 128)), rig.constant(noise(7, 3 * 128))) if clamped else None
    chosen = rig.holding(rows, choices[:, None])
    rig.kernels.experts(
        x, chosen, up, down, weighs_input, out, 1, not weighs_input, activation=activation, biases=biases
    )
    return read(out)


def _take_rows(rig: Rig) -> Floats:
    batch = batch_of([range(5)])
    batch.outputs.count[0], batch.output_rows[:2] = 2, (1, 4)
    out = rig.empty(batch.outputs, 40)
    rig.kernels.take_rows(rig.noisy(1, batch.tokens, 40), batch.output_rows, out)
    return read(out)


def _sample(vocabulary: int, rig: Rig) -> Floats:
    logits = noise(1, 5, 1, vocabulary) + np.arange(vocabulary, dtype=np.float32) / (64 * vocabulary)
    logits[:, :, 7 :: vocabulary // 8] += np.float32(9) + np.arange(8, dtype=np.float32) / 4  # a few that matter
    edits = np.array([(7, 2, 0), (20, 1, 30)], LOGIT_EDIT)
    greedy = partial(sampling_row, top_logprobs=2)
    random = partial(greedy, 0.7, uniform=0.4)
    rows = [greedy(), greedy(edits=range(2)), random(), random(top_k=3), random(top_p=0.6, min_p=0.2)]
    metadata = SamplingMetadata(np.array(rows, SAMPLING_ROW), edits)
    sampled = rig.kernels.sampler(1).sample(rig.holding(_rows(5), logits), metadata)()
    ids = np.column_stack((sampled["token_id"], sampled["top_token_ids"][:, :2]))
    digits = np.stack(np.divmod(ids, 97), -1)  # so that a wrong id is not small beside the right one
    logprobs = np.column_stack((sampled["logprob"], sampled["top_logprobs"][:, :2]))
    return np.concatenate((digits.ravel(), logprobs.ravel()), dtype=np.float32)


def _capture(rig: Rig) -> Floats:
    """Replays one recorded step over batches of different sizes."""
    batch = batch_of([range(1)] * 3)
    table, out = rig.matrix(1, MatrixShape(64, 128)), rig.empty(batch.tokens, 128)
    step, results = rig.kernels.capture(lambda: rig.kernels.embed(table, batch.token_ids, out)), []
    for token_ids in ([5, 6, 7], [9], [1, 2, 3]):
        batch.tokens.count[0], batch.token_ids[: len(token_ids)] = len(token_ids), token_ids
        step()
        results.append(read(out))
    return np.concatenate(results)


def _fill_placeholders(rig: Rig) -> Floats:
    """Samples a token for each of three slots, and embeds the next step, in which two of them are placeholders."""
    batch, sampler = batch_of([range(1)] * 3), rig.kernels.sampler(3)
    table, out = rig.matrix(1, MatrixShape(64, 128)), rig.empty(batch.tokens, 128)
    rows = np.array([sampling_row(slot=slot) for slot in (2, 0, 1)], SAMPLING_ROW)
    sampler.sample(rig.holding(_rows(3), np.eye(64)[[11, 22, 33], None]), SamplingMetadata(rows))()

    def forward() -> None:
        sampler.fill_placeholders(batch)
        rig.kernels.embed(table, batch.token_ids, out)

    step = rig.kernels.capture(forward)
    batch.token_ids[:] = PLACEHOLDER, 5, PLACEHOLDER
    step()
    return read(out)


class _Multiples:
    """Stands for three ranks, whose rows are this one's times 1, 2 and 3."""

    rank, size = 0, 3

    def shared_memory(self, size_bytes: int) -> None:
        return None

    def all_gather(self, own: DeviceArray, everyone: DeviceArray) -> None:
        for rank in range(self.size):
            everyone[rank] = own * (rank + 1)

    def all_to_all(self, own: DeviceArray, theirs: DeviceArray) -> None:
        self.all_gather(own[self.rank], theirs)

    def all_reduce(self, values: DeviceArray) -> None:
        values *= sum(range(1, self.size + 1))


def _all_reduce(rig: Rig) -> Floats:
    x = rig.holding(_rows(3), np.round(16 * noise(1, 3, 1, 72)))  # whose sums are exact even in bf16
    rig.kernels.join(_Multiples(), 3, 72)
    rig.kernels.all_reduce(x)
    return read(x)


def _matmul(name: str, run: Callable[[Rig], Floats], quick: bool = True) -> Check:
    return Check(name, run, ROUNDED, quick)


def _quantised_kv_checks(dtype: KvCacheDtype) -> Iterator[Check]:
    shapes = (GROUPED, WIDE, LATENT, WIDE_LATENT)
    grouped, wide, latent, wide_latent = (replace(shape, dtype=dtype) for shape in shapes)
    yield Check(f"write_kv, {dtype}", partial(_quantised_bytes, grouped), kv_dtype=dtype)
    for name, shape, runs in (
        ("", grouped, _SHORT_RUNS),
        (" latent", latent, _SHORT_RUNS),
        (" long", wide, (range(470, 540), range(1099, 1100))),
        (" wide latent", wide_latent, (range(560, 570), range(1))),
    ):
        yield Check(f"attend, {dtype}{name}", partial(_attend, shape, runs=runs), ROUNDED, runs is _SHORT_RUNS, dtype)


def _encoder_checks() -> Iterator[Check]:
    check, dense, attend = partial(Check, needs_encoder=True), encoder.dense, encoder.attend_segments
    yield check("gather", encoder.gather)
    yield check("layer_norm", encoder.layer_norm)
    yield check("dense", partial(dense, bfloat16, "gelu_tanh"), ROUNDED)
    yield check("dense, fp32", partial(dense, np.float32, "gelu"))
    yield check("dense, fp16", partial(dense, np.float16, "tanh"))
    yield check("dense, many rows", partial(dense, bfloat16, "gelu", rows=520, inner=1088), ROUNDED, quick=False)
    yield check("attend_segments", partial(attend, (1, 9, 3), 32, False), ROUNDED)
    yield check("attend_segments, exact", partial(attend, (1, 9, 3), 32, True), 1e-3)
    yield check("attend_segments, long", partial(attend, (300, 7), 72, False), ROUNDED, quick=False)
    yield check("attend_segments, long and exact", partial(attend, (7, 300), 64, True), 1e-3, quick=False)
    yield check("pool", encoder.pool)


def model_checks(matrices: Iterable[ModelMatrix], caches: Iterable[KvShape]) -> list[Check]:
    """Lists a check for each of a model's weight formats and shapes of KV, for which a GPU compiles its own kernels.

    They have few rows, so they take the tilings that the tuner holds all others to.
    """
    checks: dict[Hashable, Check] = {}
    for shape, dtype, is_routed in matrices:
        rule = shape.quantisation or shape.integers
        name = shape.integers.name if shape.integers else format_name(shape) if rule else np.dtype(dtype).name
        run = partial(_linear, replace(shape, outputs=_LARGE.outputs, count=1), 3, dtype=dtype)
        if is_routed:
            side = min(shape.inputs, 256)
            run = partial(_experts, replace(shape, outputs=side, inputs=side), 3, dtype=dtype)
        checks.setdefault((rule or dtype, is_routed), _matmul(f"{'experts' if is_routed else 'linear'}, {name}", run))
    for cache in caches:
        run = partial(_attend, own := replace(cache, layers=1, heads=1), runs=(range(135, 140), range(139, 140)))
        checks[own] = _matmul(f"attend, heads of {cache.key_dim}", run)
    return list(checks.values())


_USUAL_FORMATS = (INT8, GGUF_FORMATS["Q4_K"])
_SMALL, _LARGE = MatrixShape(64, 128), MatrixShape(200, 1088)
CHECKS = (
    Check("embed", _embed),
    Check("norm", _norm),
    Check("norm, wide", partial(_norm, width=7168), quick=False),
    Check("add", _add),
    Check("scale", _scale),
    Check("soft_cap", _soft_cap),
    _matmul("linear", partial(_linear, replace(_SMALL, inputs=576), 3)),  # so long that a GPU splits its sums
    _matmul("linear, gated", partial(_linear, replace(_SMALL, gated=True), 3)),
    _matmul("linear, GELU", partial(_linear, replace(_SMALL, gated=True), 3, activation=GELU_TANH)),
    _matmul("linear, int4", partial(_linear, replace(_SMALL, quantisation=INT4), 3)),
    _matmul("linear, FP8", partial(_linear, replace(_SMALL, quantisation=FP8), 3)),
    *(
        _matmul(
            f"linear, {name}", partial(_linear, MatrixShape(32, 256, integers=format), 17), format in _USUAL_FORMATS
        )
        for name, format in INTEGER_FORMATS.items()
    ),
    *(
        _matmul(f"linear, {name}, few rows", partial(_linear, MatrixShape(32, 256, integers=format), 3), quick=False)
        for name, format in INTEGER_FORMATS.items()
    ),
    _matmul("linear, by head", partial(_linear, MatrixShape(40, 64, 2), 3), quick=False),
    _matmul("linear, fp16", partial(_linear, _SMALL, 3, dtype=np.float16), quick=False),
    _matmul("linear, fp32", partial(_linear, _SMALL, 3, dtype=np.float32), quick=False),
    _matmul("linear, one long row", partial(_linear, _LARGE, 1), quick=False),
    _matmul("linear, many rows", partial(_linear, _LARGE, 520), quick=False),
    Check("rope", _rope),
    Check("copier", _copy_pages),
    Check("write_kv", _write_kv),
    _matmul("attend", partial(_attend, GROUPED)),
    _matmul("attend, sliding", partial(_attend, GROUPED, window=Window(40, False)), quick=False),
    _matmul("attend, chunked", partial(_attend, GROUPED, window=Window(68, True)), quick=False),
    _matmul("attend, sinks", partial(_attend, GROUPED, has_sinks=True)),
    _matmul("attend, heads of 512", partial(_attend, KvShape(1, 1, 512, 512, False)), quick=False),
    _matmul("attend, latent", partial(_attend, LATENT)),
    _matmul("attend, long decode", partial(_attend, WIDE, runs=(range(1099, 1100), range(40, 41))), quick=False),
    _matmul("attend, prefill", partial(_attend, WIDE, runs=(range(470, 600), range(33))), quick=False),
    _matmul("attend, wide latent", partial(_attend, WIDE_LATENT, runs=(range(560, 580), range(1))), quick=False),
    *_quantised_kv_checks(KvCacheDtype.INT8),
    *_quantised_kv_checks(KvCacheDtype.FP8),
    Check("gated_deltanet", partial(_gated_deltanet, DeltaNetHead(32, 32, 2, 4), 4), 1e-3),
    Check("gated_deltanet, wide", partial(_gated_deltanet, DeltaNetHead(128, 128, 3, 4), 40), 1e-3, quick=False),
    Check("gate", _gate),
    Check("route", partial(_route, Routing(8, 2, softmax=True, normalise=True)), 1e-3),
    Check("route, scaled", partial(_route, Routing(8, 2, softmax=True, normalise=True), has_scales=True), 1e-3),
    Check("route, grouped", partial(_route, Routing(16, 3, 4, 2, True, True, 2.5)), 1e-3),
    _matmul("experts", partial(_experts, _SMALL, 3)),
    _matmul("experts, weighing inputs", partial(_experts, _SMALL, 3, weighs_input=True), quick=False),
    _matmul("experts, int4", partial(_experts, replace(_SMALL, quantisation=INT4), 3)),
    _matmul("experts, MXFP4 with biases", partial(_experts, replace(_SMALL, quantisation=MXFP4), 3, clamped=True)),
    _matmul("experts, FP8", partial(_experts, replace(_SMALL, quantisation=FP8), 3), quick=False),
    _matmul("experts, many rows", partial(_experts, _SMALL, 150), quick=False),
    Check("take_rows", _take_rows),
    *_encoder_checks(),
    Check("sample", partial(_sample, 300), 1e-3),
    Check("sample, large vocabulary", partial(_sample, 20_000), 1e-4, quick=False),
    Check("capture", _capture),
    Check("fill_placeholders", _fill_placeholders),
    Check("all_reduce", _all_reduce, quick=False),  # last, since a back end joins only once
)
