"""The operations that have candidates. Each can launch itself, and make a twin of itself on random rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from splitfire.kernels.batch import Rows, RowSet
from splitfire.kernels.cache import KvCache
from splitfire.kernels.checks.rig import batch_of
from splitfire.kernels.cuda import cublas, flash, latent, matmul, rowwise
from splitfire.kernels.cuda.attention import LONE_ROWS, Attention, AttentionCall, PagedAttention
from splitfire.kernels.cuda.collectives import Collectives
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.lora import Lora, row_biases
from splitfire.kernels.cuda.program import TUNED_ROWS, Program
from splitfire.kernels.cuda.stack import Stack
from splitfire.kernels.cuda.step import Step
from splitfire.kernels.latent import LatentCall
from splitfire.kernels.shapes import SILU, Activation
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for

_CONTEXT_TOKENS = 2048  # of each sequence in a trial of attention
_DECODE_SEQUENCES = 32


@dataclass(frozen=True)
class Library:
    """A candidate that replaces our kernel, rather than tiling it. Its bits depend on the batch."""

    name: str
    needs_host: bool = False  # its launches follow the batch, so no graph can hold them

    def __str__(self) -> str:
        return self.name


CUBLAS, PYTORCH, FLASH_ATTN = Library("cublas"), Library("pytorch", True), Library("flash-attn", True)
UNABSORBED = Library("unabsorbed")  # ours, but it replaces a kernel as they do


class Noise:
    """Makes the buffers of a trial. Equal seeds give equal values."""

    def __init__(self, launcher: Launcher, seed: int = 0) -> None:
        self.launcher, self._generator = launcher, torch.Generator(launcher.device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.launcher.device)

    def like(self, rows: Rows, row_set: RowSet) -> Rows:
        """Returns random rows with the same strides and alignment, for which Triton then picks the same kernel."""
        shape, strides, offset = (
            (row_set.capacity, *rows.data.shape[1:]),
            rows.data.stride(),
            rows.data.storage_offset(),
        )
        last = offset % 4 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return Rows(self.normal(last + 1).as_strided(shape, strides, offset % 4), row_set)


class Problem(ABC):
    """One call of an operation, as far as one of its choices goes."""

    choice: ClassVar[str]  # the name that the operation gives to `Step.choose`
    out: Rows

    @property
    @abstractmethod
    def name(self) -> str:
        """What the cache and the reports know it by. Calls with equal names have the same winners."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Rows]: ...

    @abstractmethod
    def run(self, step: Step, library: Library | None) -> None: ...

    @abstractmethod
    def over(self, row_set: RowSet, noise: Noise) -> Self:
        """Returns the same call with buffers of its own, for these rows. It shares the weights, and any KV."""

    def sample(self, rows: int, noise: Noise) -> Self:
        """Returns a call of this many rows that touches nothing of the model's but its weights."""
        return self.over(batch_of([range(rows)]).tokens, noise)

    def trial_rows(self, rows: int) -> int:
        """Returns the size of the trial that stands for a step of this many rows."""
        return min(next((each for each in TUNED_ROWS if each >= rows), TUNED_ROWS[-1]), self.out.row_set.capacity)

    def libraries(self, rows: int) -> Sequence[Library]:
        return ()

    def own_candidates(self, launcher: Launcher, rows: int) -> Sequence[Any]:
        """Lists what the operation offers for this many rows, with its default first."""
        step, offers = Step(launcher, 0), dict[str, Sequence[Any]]()
        step.rows, step.pick = rows, lambda name, candidates: offers.setdefault(name, candidates)[0]
        self.run(step, None)
        return offers.get(self.choice, ())

    def reset(self) -> None:
        """Readies a sample for a run, so that a value which the run fails to write is seen."""
        self.out.data.fill_(torch.nan)


@dataclass(frozen=True)
class Matmul(Problem):
    choice = "matmul"
    x: Rows
    stack: Stack
    out: Rows
    bias: Tensor | None
    activation: Activation
    lora: Lora | None = None  # a step with adapters takes the winning tiling too, but no library

    @property
    def name(self) -> str:
        return f"matmul {_describe(self.stack, self.activation)}" + ", bias" * (self.bias is not None)

    @property
    def inputs(self) -> Sequence[Rows]:
        return (self.x,)

    def run(self, step: Step, library: Library | None) -> None:
        if self.lora and step.has_adapters:
            biases = row_biases(step, self.x, self.lora, self.bias)
            matmul.linear(step, self.x, self.stack, self.out, biases, self.activation)
            if not step.surveying:  # which must see both
                return
            step.begin_operation()
        (cublas if library else matmul).linear(step, self.x, self.stack, self.out, self.bias, self.activation)

    def over(self, row_set: RowSet, noise: Noise) -> Self:
        out = self.out.columns(0, self.stack.shape.outputs)
        return replace(self, x=noise.like(self.x, row_set), out=noise.like(out, row_set), lora=None)

    def libraries(self, rows: int) -> Sequence[Library]:
        return (CUBLAS,) if cublas.suits(self.stack, rows) else ()


@dataclass(frozen=True)
class RoutedExperts(Problem):
    choice = "experts"
    x: Rows
    choices: Rows
    stacks: matmul.Experts
    out: Rows
    adds: bool
    experts: int  # that the router chooses among, on this rank or not

    @property
    def name(self) -> str:
        up, down = _describe(self.stacks.up, self.stacks.activation), _describe(self.stacks.down)
        return f"experts {up}; {down}; top {self.choices.data.shape[2] // 2} of {self.experts}"

    @property
    def inputs(self) -> Sequence[Rows]:
        return self.x, self.choices

    def run(self, step: Step, library: Library | None) -> None:
        matmul.experts(step, self.x, self.choices, self.stacks, self.out, self.adds)

    def over(self, row_set: RowSet, noise: Noise) -> Self:
        """Returns this rank's own work, with an even load. Zeros stand for what its peers would send it."""
        choices, top_k = noise.like(self.choices, row_set), self.choices.data.shape[2] // 2
        choices.data[:, 0, :top_k] = noise.normal(row_set.capacity, self.experts).topk(top_k).indices
        alone = replace(self.stacks, first=0, split=None, peers=None)
        out = noise.like(self.out.columns(0, alone.down.shape.outputs), row_set)
        return replace(self, x=noise.like(self.x, row_set), choices=choices, stacks=alone, out=out, adds=False)


@dataclass(frozen=True)
class _AttentionProblem(Problem):
    """Attention has one winner for steps of all sizes, since the host plans its work for one tiling."""

    call: AttentionCall
    attention: Attention

    @property
    def name(self) -> str:
        shape, window, heads = self.call.cache.shape, self.call.window, self.call.queries.data.shape[1]
        parts = [
            f"{self.choice} attention {heads} heads on {shape.heads}",
            f"{'latent' if shape.values_in_keys else 'head_dim'} {shape.key_dim}/{shape.value_dim}",
            f"{self.context_tokens} tokens of {shape.dtype if shape.is_quantised else 'bf16'} KV",
            window and f"{'chunk' if window.chunked else 'window'} {window.tokens}",
            self.call.sinks is not None and "sinks",
        ]
        return ", ".join(part for part in parts if part)

    @property
    def out(self) -> Rows:  # type: ignore[override]
        return self.call.out

    @property
    def inputs(self) -> Sequence[Rows]:
        return (self.call.queries,)

    @property
    def context_tokens(self) -> int:
        scales, blocks = self.call.position_scales, self.out.row_set.page_tables.shape[1]
        return min(_CONTEXT_TOKENS, blocks * BLOCK_TOKENS, _CONTEXT_TOKENS if scales is None else len(scales))

    def run(self, step: Step, library: Library | None) -> None:
        if library and not step.in_graph:
            (flash.TorchAttention if library == PYTORCH else flash.FlashAttention)()(step, self.call)
        else:
            self.attention(step, self.call)

    def over(self, row_set: RowSet, noise: Noise) -> Self:
        queries, out = noise.like(self.call.queries, row_set), noise.like(self.out, row_set)
        queries.data.mul_(2 / (self.call.scale * math.sqrt(queries.data.shape[2])))  # a few keys then matter most
        return replace(self, call=replace(self.call, queries=queries, out=out), attention=PagedAttention())

    def _on_random_kv(self, runs: list[range], noise: Noise) -> Self:
        """Writes random tokens as the model would, and fills a pool of one layer with random copies of their pages."""
        shape, pool, tokens = replace(self.call.cache.shape, layers=1), self.call.cache.data, self.context_tokens
        written = batch_of([range(BLOCK_TOKENS * blocks_for(tokens))]).tokens
        source = KvCache(pool.new_zeros(blocks_for(tokens), 1, *pool.shape[2:]), shape)
        keys, values = (
            Rows(noise.normal(written.capacity, shape.heads, width), written)
            for width in (shape.key_dim, shape.value_dim)
        )
        step = Step(noise.launcher, 0)
        Program(step, lambda: rowwise.write_kv(step, source, 0, keys, values))()
        row_set = batch_of(runs).tokens
        pages = noise.normal(row_set.page_tables.size).argsort() % len(source.data)
        call = replace(self.call, cache=KvCache(source.data[pages], shape), layer=0)
        return replace(self, call=call).over(row_set, noise)


class Decode(_AttentionProblem):
    choice = "decode"

    def trial_rows(self, rows: int) -> int:
        return min(_DECODE_SEQUENCES, self.out.row_set.capacity, len(self.out.row_set.page_tables))

    def sample(self, rows: int, noise: Noise) -> Self:
        ends = (self.context_tokens - index % self.context_tokens for index in range(rows))
        return self._on_random_kv([range(end - 1, end) for end in ends], noise)


class Prefill(_AttentionProblem):
    choice = "prefill"

    def trial_rows(self, rows: int) -> int:
        return min(self.context_tokens, self.out.row_set.capacity)

    def sample(self, rows: int, noise: Noise) -> Self:
        return self._on_random_kv([range(self.context_tokens - rows, self.context_tokens)], noise)

    def libraries(self, rows: int) -> Sequence[Library]:
        is_prefill = rows - 1 > LONE_ROWS  # a trial leaves one row dead
        if not is_prefill or not isinstance(self.attention, PagedAttention) or not flash.suits(self.call):
            return ()
        return (PYTORCH, FLASH_ATTN) if find_spec("flash_attn") else (PYTORCH,)


@dataclass(frozen=True)
class LatentPrefill(Problem):
    """MLA's attention with the matmul that follows it. The choice is the form in which long runs take them."""

    choice = "form"
    call: LatentCall

    @property
    def parts(self) -> tuple[Prefill, Decode, Matmul]:
        """The other choices that the call makes."""
        call, attention = self.call, (latent.absorbed(self.call), PagedAttention())
        return (
            Prefill(*attention),
            Decode(*attention),
            Matmul(call.attended, call.head_values.data, call.out, None, SILU),
        )

    @property
    def name(self) -> str:
        return f"form of {self.parts[0].name}; {_describe(self.call.head_values.data)}"

    @property
    def out(self) -> Rows:  # type: ignore[override]
        return self.call.out

    @property
    def inputs(self) -> Sequence[Rows]:
        return self.call.queries, self.call.latent_queries

    def run(self, step: Step, library: Library | None) -> None:
        latent.attend(step, self.call, library == UNABSORBED)

    def own_candidates(self, launcher: Launcher, rows: int) -> Sequence[Any]:
        return ("absorbed",)

    def libraries(self, rows: int) -> Sequence[Library]:
        """Offers the unabsorbed form only if the trial, which leaves one row dead, would take it."""
        return (UNABSORBED,) if latent.round_slots(self.call) and rows > latent.LONG_ROWS else ()

    def trial_rows(self, rows: int) -> int:
        return self.parts[0].trial_rows(rows)

    def over(self, row_set: RowSet, noise: Noise) -> Self:
        names = ("queries", "latent_queries", "attended", "out")
        buffers: dict[str, Any] = {name: noise.like(getattr(self.call, name), row_set) for name in names}
        return replace(self, call=replace(self.call, **buffers))

    def sample(self, rows: int, noise: Noise) -> Self:
        """Makes the two forms of its queries agree, as the layer does."""
        drawn = self.parts[0].sample(rows, noise).call
        sample = replace(self, call=replace(self.call, cache=drawn.cache, layer=0)).over(drawn.out.row_set, noise)
        (queries, latent_queries), keys = sample.inputs, self.call.head_keys
        step, plain = Step(noise.launcher, 0), queries.columns(0, keys.shape.inputs)

        def absorb() -> None:
            step.begin_operation()
            matmul.linear(step, plain, keys.data, latent_queries, None, SILU)

        Program(step, absorb)()
        latent_queries.data[:, :, keys.shape.outputs :] = queries.data[:, :, keys.shape.inputs :]
        factor = drawn.queries.data.std() / latent_queries.data.std()
        for each in sample.inputs:
            each.data.mul_(factor)
        return sample

    def reset(self) -> None:
        """Also clears what an earlier candidate attended to, from which the matmul would give right results."""
        super().reset()
        self.call.attended.data.fill_(torch.nan)


@dataclass(frozen=True)
class AllReduce(Problem):
    """All ranks of the stage make its trials together, and must have the same winner."""

    choice = "all-reduce"
    collectives: Collectives
    out: Rows
    dtype: torch.dtype
    is_exact: bool  # for each row, all ranks but one add zeros
    term: Tensor | None = None  # of a sample: this rank's values
    total: Tensor | None = None  # and their sum with those that the same noise gives the other ranks

    @property
    def name(self) -> str:
        wire, ranks = str(self.dtype).removeprefix("torch."), self.collectives.peers.size
        return f"all-reduce {self.out.data.shape[2]} {wire}, {ranks} ranks" + ", exact" * self.is_exact

    @property
    def inputs(self) -> Sequence[Rows]:
        return (self.out,)

    def run(self, step: Step, library: Library | None) -> None:
        self.collectives.all_reduce(step, self.out, self.dtype)

    def over(self, row_set: RowSet, noise: Noise) -> Self:
        ranks, out = self.collectives.peers.size, noise.like(self.out, row_set)
        own = total = torch.zeros_like(out.data)
        for rank in range(ranks):
            term = noise.normal(*out.data.shape).to(self.dtype).float()
            if self.is_exact:
                term[torch.arange(len(term), device=term.device) % ranks != rank] = 0
            own, total = term if rank == self.collectives.rank else own, total + term
        return replace(self, out=out, term=own, total=total)

    def reset(self) -> None:
        assert self.term is not None
        super().reset()
        live = int(self.out.row_set.count[0])
        self.out.data[:live] = self.term[:live]


@dataclass(frozen=True)
class Winner:
    own: Any  # the best of the operation's own candidates
    library: Library | None = None  # that beat it


Winners = Callable[[Problem, int], Winner | None]  # for a step of some rows. None leaves the operation's default


def launch(step: Step, problems: Sequence[Problem], winners: Winners) -> None:
    """Launches the one operation whose choices these problems are."""
    rows, outer = step.bound(problems[0].out.row_set), step.pick
    won = {each.choice: winner for each in problems if (winner := winners(each, rows))}

    def pick(name: str, candidates: Sequence[Any]) -> Any:
        return won[name].own if name in won else outer(name, candidates) if outer else candidates[0]

    step.pick = pick
    try:
        problems[0].run(step, next((each.library for each in won.values() if each.library), None))
    finally:
        step.pick = outer


def _describe(stack: Stack, activation: Activation | None = None) -> str:
    shape, values = stack.shape, stack.parts[0]
    format = stack.format.name.lower()
    if shape.integers:
        format = shape.integers.name
    elif rule := shape.quantisation:
        format += f" {rule.group_rows}x{rule.group_inputs}/{rule.scale_bits}"
    elif values is not None and values.is_floating_point():
        format = str(values.dtype).removeprefix("torch.")
    sizes = f"{shape.count}x" * (shape.count > 1) + f"{shape.rows}x{shape.inputs}"
    whole = f" of {stack.whole_rows} rows" * (stack.whole_rows != shape.rows)
    return f"{sizes}{whole}, {format}" + (f", {activation.kind}" if activation and shape.gated else "")
