"""`splitfire plan`: how a model fits on some GPUs, from its config.json alone."""

import json
import shlex
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from splitfire.cli import options
from splitfire.cli.serve_flags import changed_flags
from splitfire.cli.values import context_option
from splitfire.config import DEFAULT_MODEL, USUAL_LORA_RANK, USUAL_LORA_SLOTS, LoraSlots, WeightFormat, WorkerConfig
from splitfire.kernels.formats import Backend, Storage
from splitfire.loading.source import resolve_config
from splitfire.models.families import generates
from splitfire.models.served import read_served_spec
from splitfire.models.shard import Shard, list_weights
from splitfire.models.spec import ModelSpec
from splitfire.planning.gpus import Gpus, parse_gpus
from splitfire.planning.memory import RUNTIME_BYTES, context_length, gpu_budget_bytes, tower_memory
from splitfire.planning.placement import Placement, best_placement, placements
from splitfire.planning.sharding import layout_name
from splitfire.sizes import format_size

_COLUMNS = ("Shape", "Workers", "Weights", "Workspace", "KV", "KV in all", "KV tokens")
_STATE_COLUMNS = ("State", "Sequences")
_LAST_COLUMNS = ("Context", "Roles")


def _gpus(text: str) -> Gpus:
    try:
        return parse_gpus(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def plan(
    gpus: Annotated[Gpus, typer.Option(parser=_gpus, metavar="COUNTxKIND", help="As in 8xH100, or 4x48GiB.")],
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", envvar="SPLITFIRE_MODEL", help="A hub id, a folder, a GGUF, or a config.json."),
    ] = DEFAULT_MODEL,
    revision: options.Revision = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = WorkerConfig.gpu_memory_utilization,
    max_model_len: Annotated[int | None, context_option("The context that must fit.", "the most that does")] = None,
    max_num_seqs: options.MaxNumSeqs = WorkerConfig.max_num_seqs,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    kv_cache_dtype: options.KvDtype = WorkerConfig.kv_cache_dtype,
    weights: options.Weights = WorkerConfig.weights,
    dtype: options.WeightDtype = WorkerConfig.dtype,
    quantization: options.Quantization = None,
    language_model_only: options.LanguageModelOnly = WorkerConfig.language_model_only,
    enable_lora: options.EnableLora = False,
    max_loras: options.MaxLoras = USUAL_LORA_SLOTS,
    max_lora_rank: options.MaxLoraRank = USUAL_LORA_RANK,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON rather than a table.")] = False,
) -> None:
    """Work out how a model fits on some GPUs, from its config.json alone."""
    config = WorkerConfig(
        model,
        revision,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        kv_cache_dtype=kv_cache_dtype,
        max_num_batched_tokens=max_num_batched_tokens,
        weights=weights,
        dtype=dtype,
        quantisation=quantization,
        language_model_only=language_model_only,
        lora=LoraSlots(max_loras, max_lora_rank) if enable_lora else LoraSlots(),
        gpu_memory_utilization=gpu_memory_utilization,
    )
    budget_bytes = gpu_budget_bytes(gpus.memory_bytes, gpu_memory_utilization)
    if not generates(path := resolve_config(model, revision)):
        from splitfire.cli.plan_pooling import PoolingReport  # imports numpy

        pooling = PoolingReport.of(path, config, gpus, budget_bytes)
        print(json.dumps(pooling.data(), indent=2) if as_json else pooling.text())
        return
    spec = read_served_spec(path, quantization, language_model_only)
    context_length(config, spec)  # refuses one that is too long
    candidates = placements(spec, config, gpus.count, budget_bytes)
    report = _Report(spec, config, gpus, gpu_memory_utilization, candidates, best_placement(candidates))
    print(json.dumps(report.data(), indent=2) if as_json else report.text())


@dataclass(frozen=True)
class _Report:
    spec: ModelSpec
    config: WorkerConfig
    gpus: Gpus
    utilization: float
    candidates: list[Placement]
    best: Placement

    def data(self) -> dict[str, Any]:
        return self._figures(self.best) | {
            "gpus": self.gpus.count,
            "gpu_bytes": self.gpus.memory_bytes,
            "budget_bytes_per_gpu": self.best.budget_bytes,
            "checkpoint_bytes": self._checkpoint_bytes(),
            "tower_bytes": self._tower_bytes(),
            "shapes": [self._figures(each) for each in self.candidates],
        }

    def text(self) -> str:
        recurrent = self.best.states is not None
        gpus, rows = self.gpus, [_COLUMNS + _STATE_COLUMNS * recurrent + _LAST_COLUMNS, *map(_row, self.candidates)]
        budget_bytes = max(self.best.budget_bytes, 0)
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            [
                f"The checkpoint's text weights are {format_size(self._checkpoint_bytes())}.",
                *self._tower_lines(),
                f"{gpus.count} x {gpus.name}: {self.utilization:g} of {format_size(gpus.memory_bytes)}, less"
                f" {format_size(RUNTIME_BYTES)} for CUDA, leaves {format_size(budget_bytes)} on each.",
                "",
                *("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows),
                "",
                f"Weights, workspace{', KV and state' if recurrent else ' and KV'} are those of the fullest GPU."
                " The other figures are one worker's.",
                *self._verdict(),
            ]
        )

    def _verdict(self) -> list[str]:
        best = self.best
        if not best.fits:
            return [
                f"It does not fit. {layout_name(best.layout)} comes closest: with {best.context_tokens:,} tokens of KV,"
                f" it needs {format_size(best.needed_bytes)} on one GPU, which is"
                f" {format_size(best.needed_bytes - best.budget_bytes)} too much."
            ]
        roles = "Both roles fit." if best.prefill_workers else "It is one worker, which both prefills and decodes."
        lines = [f"The best is {layout_name(best.layout)}. {roles} A step takes up to {best.step_tokens:,} tokens."]
        if best.states is not None:
            lines.append(
                f"Recurrent state takes {format_size(best.state_bytes)} in all, for {best.states:,} sequences,"
                " running or cached."
            )
        if best.short_kv_tokens < best.kv_tokens:
            lines.append(f"Requests too short to free any blocks share {best.short_kv_tokens:,} tokens of KV.")
        model = "MODEL" if self.config.model.endswith(".json") else self.config.model
        return [*lines, "", shlex.join(["splitfire", "serve", model, *self._flags(best)])]

    def _checkpoint_bytes(self) -> int:
        return sum(weight.stored_bytes for weight in list_weights(Shard.whole(self.spec)))

    def _tower_bytes(self) -> int:
        storage = Storage(Backend.GPU, self.config.weights is WeightFormat.PACKED)
        return tower_memory(Shard.whole(self.spec), storage).fixed_bytes

    def _tower_lines(self) -> list[str]:
        if not self.spec.vision:
            return []
        return [
            f"Its vision tower takes {format_size(self._tower_bytes())} of a worker's first GPU, with its workspace."
            " --language-model-only leaves it out."
        ]

    def _figures(self, placement: Placement) -> dict[str, Any]:
        layout, ranks = placement.layout, placement.ranks
        return {
            "fits": placement.fits,
            "both_roles": placement.fits and placement.prefill_workers > 0,
            "tp": layout.tp,
            "pp": layout.pp,
            "expert_parallel": layout.expert_parallel,
            "workers": placement.workers,
            "step_tokens": placement.step_tokens,
            "weight_bytes_per_gpu": max(rank.weight_bytes for rank in ranks),
            "workspace_bytes_per_gpu": max(rank.workspace_bytes for rank in ranks),
            "needed_bytes_per_gpu": placement.needed_bytes,
            "kv_bytes_total": placement.kv_bytes,
            "kv_tokens": placement.kv_tokens,
            "short_kv_tokens": placement.short_kv_tokens,
            "state_bytes_total": placement.state_bytes,
            "state_sequences": placement.states,
            "max_model_len": placement.context_tokens,
            "flags": self._flags(placement) if placement.fits else None,
            "ranks": [
                {
                    "layers": len(shard.layers),
                    "weight_bytes": rank.weight_bytes,
                    "workspace_bytes": rank.workspace_bytes,
                    "kv_bytes": pools.kv_bytes(placement.pages),
                    "state_bytes": pools.state_bytes(placement.pages),
                }
                for shard, rank, pools in zip(placement.shards, ranks, placement.pools, strict=True)
            ],
        }

    def _flags(self, placement: Placement) -> list[str]:
        layout = placement.layout
        settings = [
            ("--tensor-parallel-size", layout.tp, 1),
            ("--pipeline-parallel-size", layout.pp, 1),
            ("--prefill-workers", placement.prefill_workers, 1),
            ("--decode-workers", placement.workers - placement.prefill_workers, 1),
            ("--max-model-len", placement.context_tokens, self.spec.max_positions),
        ]
        flags = changed_flags(self.config, settings) + ["--enable-expert-parallel"] * layout.expert_parallel
        if (lora := self.config.lora).count:
            flags += ["--enable-lora", "--max-loras", str(lora.count), "--max-lora-rank", str(lora.rank)]
        return flags + ["--language-model-only"] * self.config.language_model_only


def _row(placement: Placement) -> tuple[str, ...]:
    pages, ranks = placement.pages, zip(placement.ranks, placement.pools, strict=True)
    fullest, pools = max(ranks, key=lambda rank: rank[0].fixed_bytes + rank[1].total_bytes(pages))
    sizes = (fullest.weight_bytes, fullest.workspace_bytes, pools.kv_bytes(pages), placement.kv_bytes)
    state = () if placement.states is None else (format_size(pools.state_bytes(pages)), f"{placement.states:,}")
    roles = "both" if placement.prefill_workers else "one"
    ending = (f"{placement.context_tokens:,}", roles) if placement.fits else ("-", "none")
    return (
        layout_name(placement.layout),
        str(placement.workers),
        *map(format_size, sizes),
        f"{placement.kv_tokens:,}",
        *state,
        *ending,
    )
