"""Launches, on meta tensors, every tiling that the tuner could pick for each weight format and each shape of KV."""

from dataclasses import replace
from functools import partial

import numpy as np

from splitfire.config import KvCacheDtype
from splitfire.kernels.batch import Rows
from splitfire.kernels.checks.rig import batch_of
from splitfire.kernels.cuda import latent
from splitfire.kernels.cuda.backend import TritonKernels
from splitfire.kernels.cuda.lora import DeviceLoraStack, Lora, row_biases
from splitfire.kernels.encoder import SegmentAttention
from splitfire.kernels.formats import format_name
from splitfire.kernels.integers import FINE_INT4, GGUF_FORMATS, INT4, INT8
from splitfire.kernels.latent import LatentCall
from splitfire.kernels.lora import LoraShape
from splitfire.kernels.shapes import MXFP4, MatrixShape, Quantisation
from splitfire.kv.spec import KvShape
from support.gpu import SHARED_BYTES, meta_matrix

# One for each way of reading codes and scales. Q4_1 is read as Q4_K is, Q5_K as Q5_1, and Q5_0 as Q8_0.
FORMATS = {
    **{name: {} for name in ("bfloat16", "float16", "float32", "packed")},
    "int4-g32": {"quantisation": Quantisation("int4", 32, 1, 16)},
    "int4-g128-fp32": {"quantisation": Quantisation("int4", 128)},
    "fp8": {"quantisation": Quantisation("fp8", 128, 128)},
    "mxfp4": {"quantisation": MXFP4},
    **{each.name: {"integers": each} for each in (INT8, INT4, FINE_INT4)},
    **{name: {"integers": GGUF_FORMATS[name]} for name in ("Q8_0", "Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K", "Q5_1", "Q6_K")},
}
_HEADS = {  # each with the query heads that it has in Llama 3, gpt-oss, Gemma 4 and Kimi
    "128": (KvShape(1, 8, 128, 128, False), 32),
    "64": (KvShape(1, 8, 64, 64, False), 64),
    "96": (KvShape(1, 8, 96, 96, False), 32),
    "256": (KvShape(1, 8, 256, 256, False), 16),
    "512": (KvShape(1, 2, 512, 512, False), 16),
    "latent": (KvShape(1, 1, 576, 512, True), 8),
}
CACHES = {f"kv-{name}": each for name, each in _HEADS.items()} | {
    f"kv-{name}-{dtype.value}": (replace(_HEADS[name][0], dtype=dtype), _HEADS[name][1])
    for name in ("128", "64", "256", "512", "latent")
    for dtype in (KvCacheDtype.INT8, KvCacheDtype.FP8)
}
ROWS = (1, 32, 64, 128, 512, 1024, 4096)


def candidate_launches(name, arch):
    """Yields what each launch that multiplies is for, and the launch."""
    if name in UNTUNED:
        operation, kernel_names = UNTUNED[name]
        for launch in _launches(arch, operation, None):
            if launch.kernel.__name__ in kernel_names:
                yield (
                    {"name": name, "choice": "", "tiling": launch.kernel.__name__, "default": False, "rows": 0},
                    launch,
                )
        return
    for labels, operation in (_matmuls if name in FORMATS else _attentions)(name):
        offered = {}
        _launches(arch, operation, lambda choice, tilings, offered=offered: offered.setdefault(choice, tilings)[0])
        for choice, tilings in offered.items():
            for tiling in tilings:
                picked = {choice: tiling}
                for launch in _launches(
                    arch, operation, lambda name, others, picked=picked: picked.get(name, others[0])
                ):
                    if launch.kernel.__name__ in _KERNELS[choice]:
                        about = {"name": name, "choice": choice, "tiling": str(tiling), "default": tiling == tilings[0]}
                        yield labels | about, launch
    if name in CACHES and CACHES[name][0].values_in_keys:
        for launch in _launches(arch, partial(launch_unabsorbed, *CACHES[name]), None):
            if launch.kernel.__name__ in ("expand_latents", "attend_expanded"):
                about = {"name": name, "choice": "form", "tiling": launch.kernel.__name__, "default": True}
                yield {"rows": 512} | about, launch


_KERNELS = {
    "matmul": ("matmul",),
    "experts": ("matmul",),
    "prefill": ("attend_prefill",),
    "decode": ("attend_spans",),
}


def _launches(arch, operation, pick):
    kernels = TritonKernels("meta", pick=pick)
    kernels.launcher.generation, kernels.launcher.shared_bytes = arch // 10, SHARED_BYTES[arch]
    operation(kernels)
    return kernels.launcher.recorded


def meta_stack(name, *sizes):
    shape = MatrixShape(*sizes, **FORMATS[name])
    return meta_matrix(shape, format_name(shape) if FORMATS[name] else name)


def _matmuls(name):
    matrix = partial(meta_stack, name)

    def linear(rows, kernels):
        x, out = _rows(kernels, rows, 4096, 14336)
        kernels.linear(x, matrix(14336, 4096, 1, True), out)

    def experts(rows, kernels):
        x, choices, out = _rows(kernels, rows, 2048, 8, 2048)
        kernels.experts(x, choices, matrix(1024, 2048, 32, True), matrix(2048, 1024, 32), False, out)

    for rows in ROWS:
        if name != "mxfp4":  # only experts have it
            yield {"rows": rows}, partial(linear, rows)
        yield {"rows": rows}, partial(experts, rows)


def _attentions(name):
    shape, heads = CACHES[name]

    def attend(kernels):
        queries, out = (
            each.heads(heads) for each in _rows(kernels, 512, heads * shape.key_dim, heads * shape.value_dim)
        )
        kernels.attend(kernels.kv_cache(shape, 1000), 0, queries, 0.1, out)

    yield {"rows": 512}, attend


def launch_unabsorbed(shape, heads, kernels):
    """At DeepSeek's and Kimi's sizes."""
    widths = (192, shape.key_dim, shape.value_dim, 128)
    queries, latent_queries, *results = (
        each.heads(heads) for each in _rows(kernels, 512, *(heads * width for width in widths))
    )
    stacks = meta_stack("packed", shape.value_dim, 128, heads), meta_stack("packed", 128, shape.value_dim, heads)
    call = LatentCall(kernels.kv_cache(shape, 1000), 0, queries, latent_queries, *stacks, 0.1, *results)
    kernels._run(latent.attend, call, True)


def _attend_segments(kernels):
    """At the head sizes of MiniLM, BERT, SigLIP and Llama 4's tower."""
    for head_dim, exact in ((32, True), (32, False), (64, True), (64, False), (72, True), (72, False), (88, False)):
        queries, out = (each.heads(16) for each in _rows(kernels, 512, 16 * head_dim, 16 * head_dim))
        bounds = np.tile(np.int32([0, 512]), (512, 1))
        kernels.attend_segments(SegmentAttention(queries, queries.data, queries.data, bounds, 0.1, out, exact))


def _add_row_biases(kernels):
    """LoRA's matmuls differ from the candidates only after their loops. These are the narrowest and the fullest."""
    for rows in (1, 128, 1024):
        x, out = _rows(kernels, rows, 4096, 14336)
        kernels.linear(x, meta_stack("packed", 14336, 4096, 1, True), out, kernels.zeros(rows, 2 * 14336)[:, 0])


def _shrink_and_expand(kernels):
    (x,), shape = _rows(kernels, 128, 4096), LoraShape(4096, (14336, 14336), True, 8, 64)
    lora = Lora(DeviceLoraStack(kernels.launcher, shape), np.zeros(1, np.int32))
    kernels._run(row_biases, x, lora, None)


UNTUNED = {  # the other kernels that multiply
    "encoder": (_attend_segments, ("segment_attention",)),
    "row-biases": (_add_row_biases, ("matmul",)),
    "lora": (_shrink_and_expand, ("shrink", "expand")),
}


def _rows(kernels, rows, *widths):
    batch = batch_of([range(rows)])
    return [Rows(kernels.zeros(rows, width), batch.tokens) for width in widths]
