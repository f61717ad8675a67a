"""The flags that several commands share. Their defaults are in `splitfire.config`."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import typer

from splitfire.chat.tools.formats import check_parser
from splitfire.cli.groups import OneModel
from splitfire.cli.lora_modules import parse_lora_modules
from splitfire.cli.origins import parse_hosts, parse_media_domains, parse_origins
from splitfire.cli.values import (
    NAME_SEPARATOR,
    check_generation_source,
    check_json,
    check_lifetime,
    check_lora_modules,
    check_overrides,
    check_quantisation,
    check_reasoning_parser,
    check_share,
    check_tuning_time,
    context_option,
    count_option,
    file_option,
    list_option,
    parse_dtype,
    parse_image_limit,
    parse_kv_cache_dtype,
    parse_tokens,
    port_option,
    seconds_option,
    size_option,
)
from splitfire.config import (
    DEFAULT_MODEL,
    DRAIN_TIMEOUT_S,
    MAX_LORA_RANK,
    MAX_WORKERS,
    TUNING_TIME_S,
    USUAL_LORA_RANK,
    USUAL_LORA_SLOTS,
    AttentionBackend,
    Device,
    Dtype,
    GatewayConfig,
    KernelChoice,
    KvCacheDtype,
    LoraSlots,
    ModelConfig,
    ParallelLayout,
    RunnerKind,
    Security,
    StoreConfig,
    Transport,
    WeightFormat,
    WorkerConfig,
)
from splitfire.errors import ConfigError
from splitfire.process.credentials import chosen_token, read_api_keys, refuse_llama_cpp_variable
from splitfire.process.key_file import open_key_file
from splitfire.rpc.tls import check_tls
from splitfire.sizes import format_size

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", envvar="SPLITFIRE_MODEL", help="A hub id, a folder, a .gguf file, or REPO:Q4_K_M."),
]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="The hub's branch, tag or commit.")]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]
GrpcPort = Annotated[int, port_option("The gRPC port.")]

MaxModelLen = Annotated[
    int | None, context_option("The most tokens in a prompt and its completion.", "the model's own")
]
MaxNumSeqs = Annotated[int, count_option("The most sequences that a worker runs at once.")]
MaxNumBatchedTokens = Annotated[
    int | None,
    typer.Option(parser=parse_tokens, metavar="N", help="The most tokens in one step.", show_default="the role's own"),
]
Threads = Annotated[int | None, count_option("The most threads that a worker computes on.", "the usable cores")]
KvCacheMemory = Annotated[int | None, size_option("Each worker's KV pool.", "from the free memory")]
KvDtype = Annotated[
    KvCacheDtype,
    typer.Option(parser=parse_kv_cache_dtype, metavar="auto|fp8|int8", help="The KV cache's type. 8 bits are lossy."),
]
KvTransport = Annotated[Transport, typer.Option(help="How KV moves between workers and the store.")]
Weights = Annotated[WeightFormat, typer.Option(help="The weights' form in memory. Both give the same bits.")]
WeightDtype = Annotated[
    Dtype,
    typer.Option(
        parser=parse_dtype, metavar="auto|bfloat16", help="bfloat16 rounds a BERT's or a RoBERTa's weights, for speed."
    ),
]
Quantization = Annotated[
    str | None,
    typer.Option(
        "--quantization",
        "-q",
        callback=check_quantisation,
        metavar="[int8|int4]",
        help="Round 16-bit weights to this format. It loses some accuracy.",
        show_default="none",
    ),
]
WeightCacheSize = Annotated[
    int | None,
    size_option("The disk cache of prepared weights. 0 turns it off.", "64GiB, or more for GPUs"),
]
Kernels = Annotated[KernelChoice, typer.Option(help="The kernel back end. auto: triton on GPUs, else native.")]
DeviceChoice = Annotated[Device, typer.Option(help="The device type. auto takes GPUs if there are any that work.")]
Attention = Annotated[AttentionBackend, typer.Option(help="The attention kernel for prefill on a GPU.")]
LanguageModelOnly = Annotated[
    bool,
    typer.Option(
        "--language-model-only/--no-language-model-only", help="Leave the vision tower out, and take no images."
    ),
]
EnableLora = Annotated[bool, typer.Option("--enable-lora/--no-enable-lora", help="Keep room for LoRA adapters.")]
MaxLoras = Annotated[int, count_option("The most adapters that a worker runs at once.")]
MaxLoraRank = Annotated[int, typer.Option(min=1, max=MAX_LORA_RANK, metavar="N", help="An adapter's highest rank.")]
BatchInvariant = Annotated[
    bool,
    typer.Option(
        "--batch-invariant/--no-batch-invariant",
        help="Give a request the same bits in any batch. Without it, a GPU uses the fastest kernels.",
    ),
]
KernelTuningTime = Annotated[
    float | None,
    typer.Option(
        callback=check_tuning_time,
        metavar="SECONDS",
        help="The most time that a start spends tuning GPU kernels. 0 uses only what is cached.",
        show_default=f"{TUNING_TIME_S:g}",
    ),
]
GpuMemoryUtilization = Annotated[
    float, typer.Option(callback=check_share, metavar="SHARE", help="How much of each GPU's memory to use.")
]
Speculate = Annotated[
    str, typer.Option(metavar="off|ngram|MODEL", help="Speculative decoding's drafter. Outputs stay the same.")
]
TensorParallelSize = Annotated[int, count_option("The ranks that split each layer of a worker.")]
PipelineParallelSize = Annotated[int, count_option("The stages that split a worker's layers.")]
RoleTp = Annotated[int | None, count_option("The tensor-parallel size of this role.", "--tensor-parallel-size")]
RolePp = Annotated[int | None, count_option("The pipeline-parallel size of this role.", "--pipeline-parallel-size")]
AsyncScheduling = Annotated[
    bool | None,
    typer.Option(
        "--async-scheduling/--no-async-scheduling",
        help="Launch each step before the last one's tokens have reached the host.",
        show_default="on GPUs",
    ),
]
EnableExpertParallel = Annotated[
    bool,
    typer.Option(
        "--enable-expert-parallel/--no-enable-expert-parallel",
        help="Give each rank whole experts, not a slice of every one.",
    ),
]


@dataclass(frozen=True)
class ModelFlags:
    """The flags of the gateway and the workers alike."""

    model: Model = DEFAULT_MODEL
    revision: Revision = None
    served_model_name: Annotated[
        str | None,
        typer.Option(metavar="NAME...", help="The model's name in the API, and aliases.", show_default="MODEL"),
    ] = None
    runner: Annotated[
        RunnerKind, typer.Option(help="Refuse a model of another kind. pooling: it embeds or reranks.")
    ] = RunnerKind.AUTO
    drain_timeout: Annotated[float, seconds_option("How long requests may go on after SIGTERM.")] = DRAIN_TIMEOUT_S
    enable_lora: EnableLora = False
    max_lora_rank: MaxLoraRank = USUAL_LORA_RANK

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name.split(NAME_SEPARATOR))) if self.served_model_name else ()


@dataclass(frozen=True)
class GatewayModelFlags:
    """The gateway's flags that may differ between its models."""

    chat_template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A Jinja template, or its file.", show_default="the model's own")
    ] = None
    tool_call_parser: Annotated[
        str | None, typer.Option(metavar="NAME", help="The format of tool calls.", show_default="from the template")
    ] = None
    reasoning_parser: Annotated[
        str | None,
        typer.Option(
            callback=check_reasoning_parser,
            metavar="NAME",
            help="The markers of reasoning.",
            show_default="from the template",
        ),
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None, typer.Option(callback=check_json, metavar="JSON", help="Variables for the chat template.")
    ] = None
    generation_config: Annotated[
        str,
        typer.Option(
            callback=check_generation_source,
            metavar="auto|vllm|FOLDER",
            help="The source of sampling defaults: the model, none or a folder.",
        ),
    ] = ModelConfig.generation_config
    override_generation_config: Annotated[
        str | None,
        typer.Option(callback=check_overrides, metavar="JSON", help="Sampling defaults that beat that source's."),
    ] = None
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Seeds the requests that have no seed.", show_default="random")
    ] = None
    enable_prefix_caching: Annotated[bool, typer.Option(help="Let requests reuse each other's KV.")] = True
    min_prefill_tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="A prompt with fewer uncached tokens goes straight to decode.",
            show_default="32, or more for GPUs",
        ),
    ] = ModelConfig.min_prefill_tokens
    max_queued_requests: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Sequences that may wait in the queue.", show_default="from the workers"),
    ] = None
    queue_timeout: Annotated[float, seconds_option("How long a request waits while there is no decode worker.")] = (
        ModelConfig.queue_timeout_s
    )
    limit_mm_per_prompt: Annotated[
        int | None,
        typer.Option(
            parser=parse_image_limit,
            metavar="JSON",
            help='The most images in a request, as in {"image": 4}.',
            show_default=str(ModelConfig.max_images),
        ),
    ] = None
    lora_modules: Annotated[
        str | None,
        typer.Option(callback=check_lora_modules, metavar="NAME=FOLDER...", help="PEFT adapters, served as models."),
    ] = None
    allow_runtime_lora_updating: Annotated[
        bool, typer.Option(help="Let an operator load and unload adapters while serving.")
    ] = False

    @property
    def max_images(self) -> int:
        return ModelConfig.max_images if self.limit_mm_per_prompt is None else self.limit_mm_per_prompt

    def config(self, shared: ModelFlags) -> ModelConfig:
        if (self.lora_modules or self.allow_runtime_lora_updating) and not shared.enable_lora:
            flag = "--lora-modules" if self.lora_modules else "--allow-runtime-lora-updating"
            raise ConfigError(f"{flag} needs --enable-lora")
        as_in_vllm = os.getenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
        return ModelConfig(
            model=shared.model,
            revision=shared.revision,
            runner=shared.runner,
            served_model_names=shared.names,
            chat_template=self.chat_template,
            tool_call_parser=check_parser(self.tool_call_parser),
            reasoning_parser=self.reasoning_parser,
            template_defaults=json.loads(self.default_chat_template_kwargs or "{}"),
            generation_config=self.generation_config,
            generation_overrides=json.loads(self.override_generation_config or "{}"),
            seed=self.seed,
            prefix_caching=self.enable_prefix_caching,
            min_prefill_tokens=self.min_prefill_tokens,
            max_queued_requests=self.max_queued_requests,
            queue_timeout_s=self.queue_timeout,
            max_images=self.max_images,
            max_lora_rank=shared.max_lora_rank * shared.enable_lora,
            lora_modules=parse_lora_modules((self.lora_modules or "").split(NAME_SEPARATOR)),
            runtime_lora_updating=shared.enable_lora and (self.allow_runtime_lora_updating or as_in_vllm),
        )


@dataclass(frozen=True)
class GatewayFlags:
    host: Host = GatewayConfig.host
    port: Annotated[int, port_option("The HTTP port.")] = GatewayConfig.port
    grpc_port: GrpcPort = GatewayConfig.grpc_port
    responses_store_memory: Annotated[
        int,
        size_option("The memory for stored responses. 0 keeps none.", format_size(GatewayConfig.responses_store_bytes)),
    ] = GatewayConfig.responses_store_bytes
    allowed_media_domains: Annotated[
        Sequence[str] | None, list_option(parse_media_domains, "HOST...", "The hosts that image URLs may name.")
    ] = None
    api_key: Annotated[list[str] | None, typer.Option(metavar="KEY...", help="Callers must send one of these.")] = None
    api_key_file: Annotated[Path | None, file_option("More keys, one to a line, with weights and quotas.")] = None
    allowed_origins: Annotated[
        Sequence[str] | None, list_option(parse_origins, "JSON", "The origins of the web pages that may call, or *.")
    ] = None
    allowed_hosts: Annotated[
        Sequence[str] | None, list_option(parse_hosts, "NAME,...", "With no keys, the names that callers may use.")
    ] = None

    def config(
        self, shared: ModelFlags, defaults: GatewayModelFlags, models: Sequence[OneModel], security: Security
    ) -> GatewayConfig:
        if not security.tls_cert:
            refuse_llama_cpp_variable("LLAMA_ARG_SSL_CERT_FILE", "SPLITFIRE_TLS_CERT and SPLITFIRE_TLS_KEY")
        configs = tuple(each[GatewayModelFlags].config(each[ModelFlags]) for each in models)
        _check_names(configs)
        return GatewayConfig(
            models=configs,
            model_defaults=ModelConfig(  # a template or a parser is for the model that it was given with
                seed=defaults.seed,
                prefix_caching=defaults.enable_prefix_caching,
                max_queued_requests=defaults.max_queued_requests,
                queue_timeout_s=defaults.queue_timeout,
                max_images=defaults.max_images,
            ),
            host=self.host,
            port=self.port,
            grpc_port=self.grpc_port,
            responses_store_bytes=self.responses_store_memory,
            allowed_media_domains=tuple(self.allowed_media_domains or ()),
            drain_timeout_s=shared.drain_timeout,
            api_keys=read_api_keys(self.api_key or (), has_file=bool(self.api_key_file)),
            key_file=open_key_file(self.api_key_file) if self.api_key_file else GatewayConfig.key_file,
            allowed_origins=tuple(self.allowed_origins or ()),
            allowed_hosts=tuple(self.allowed_hosts or ()),
            security=security,
        )


def _check_names(models: Sequence[ModelConfig]) -> None:
    """Raises ConfigError unless each name that a request may give stands for one model."""
    owners: dict[str, ModelConfig] = {}
    for model in models:
        for name in (*model.names, *model.lora_modules):
            if (owner := owners.setdefault(name, model)) is not model:
                key = "lora-modules" if name in model.lora_modules | owner.lora_modules else "served-model-name"
                raise ConfigError(
                    f"two models ({owner.model} and {model.model}) have the name {name!r}:"
                    f" give each its own {key}, under `models:` in a config file"
                )


@dataclass(frozen=True)
class WorkerFlags:
    max_model_len: MaxModelLen = None
    max_num_seqs: MaxNumSeqs = WorkerConfig.max_num_seqs
    max_num_batched_tokens: MaxNumBatchedTokens = None
    kv_cache_memory: KvCacheMemory = None
    kv_cache_dtype: KvDtype = WorkerConfig.kv_cache_dtype
    language_model_only: LanguageModelOnly = WorkerConfig.language_model_only
    max_loras: MaxLoras = USUAL_LORA_SLOTS
    kv_transport: KvTransport = WorkerConfig.kv_transport
    weights: Weights = WorkerConfig.weights
    dtype: WeightDtype = WorkerConfig.dtype
    quantization: Quantization = None
    weight_cache_size: WeightCacheSize = WorkerConfig.weight_cache_bytes
    kernels: Kernels = WorkerConfig.kernels
    device: DeviceChoice = WorkerConfig.device
    gpu_memory_utilization: GpuMemoryUtilization = WorkerConfig.gpu_memory_utilization
    attention_backend: Attention = WorkerConfig.attention_backend
    batch_invariant: BatchInvariant = WorkerConfig.batch_invariant
    kernel_tuning_time: KernelTuningTime = None
    speculate: Speculate = WorkerConfig.speculate
    async_scheduling: AsyncScheduling = None
    threads: Threads = None
    tensor_parallel_size: TensorParallelSize = 1
    pipeline_parallel_size: PipelineParallelSize = 1
    enable_expert_parallel: EnableExpertParallel = False

    def config(
        self, shared: ModelFlags, security: Security, tp: int | None = None, pp: int | None = None
    ) -> WorkerConfig:
        return WorkerConfig(
            model=shared.model,
            revision=shared.revision,
            runner=shared.runner,
            served_model_names=shared.names,
            kv_transport=self.kv_transport,
            max_model_len=self.max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            kv_cache_bytes=self.kv_cache_memory,
            kv_cache_dtype=self.kv_cache_dtype,
            language_model_only=self.language_model_only,
            lora=LoraSlots(self.max_loras, shared.max_lora_rank) if shared.enable_lora else LoraSlots(),
            weights=self.weights,
            dtype=self.dtype,
            quantisation=self.quantization,
            weight_cache_bytes=self.weight_cache_size,
            kernels=self.kernels,
            device=self.device,
            gpu_memory_utilization=self.gpu_memory_utilization,
            attention_backend=self.attention_backend,
            batch_invariant=self.batch_invariant,
            tuning_time_s=self.kernel_tuning_time,
            speculate=self.speculate,
            async_scheduling=self.async_scheduling,
            threads=self.threads,
            layout=ParallelLayout(
                tp or self.tensor_parallel_size, pp or self.pipeline_parallel_size, self.enable_expert_parallel
            ),
            drain_timeout_s=shared.drain_timeout,
            security=security,
        )


@dataclass(frozen=True)
class RoleFlags:
    """How many workers of each role `serve` starts for a model, and their parallel layouts."""

    prefill_workers: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_WORKERS,
            metavar="N",
            help="Prefill workers. With 0, decode does both.",
            show_default="1, if there are GPUs enough",
        ),
    ] = None
    decode_workers: Annotated[int, typer.Option(min=1, max=MAX_WORKERS, metavar="N", help="Decode workers.")] = 1
    prefill_tp: RoleTp = None
    prefill_pp: RolePp = None
    decode_tp: RoleTp = None
    decode_pp: RolePp = None


# The flags that an entry of a config file's `models:` may have.
PER_MODEL_FLAGS = {
    f"--{each.name.replace('_', '-')}"
    for group in (ModelFlags, GatewayModelFlags, WorkerFlags, RoleFlags)
    for each in fields(group)
} - {"--drain-timeout", "--kv-transport"}


@dataclass(frozen=True)
class StoreFlags:
    kv_store_memory: Annotated[int | None, size_option("Each KV store's memory.", "from the free memory")] = None
    kv_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Also keep KV blocks on disk, where they outlast a restart.")
    ] = None
    kv_dir_size: Annotated[int | None, size_option("The most that each store keeps there.", "from the free space")] = (
        None
    )
    kv_dir_expiry: Annotated[
        float, typer.Option(callback=check_lifetime, metavar="SECONDS", help="How long an unused block stays there.")
    ] = StoreConfig.disk_expiry_s

    def config(self, transport: Transport, security: Security) -> StoreConfig:
        if self.kv_dir_size is not None and not self.kv_dir:
            raise ConfigError("--kv-dir-size needs --kv-dir")
        if self.kv_dir_size == 0:
            raise ConfigError("--kv-dir-size must be above 0: to keep nothing on disk, leave out --kv-dir")
        return StoreConfig(
            memory_bytes=self.kv_store_memory,
            disk_folder=str(Path(self.kv_dir).expanduser().absolute()) if self.kv_dir else None,
            disk_bytes=self.kv_dir_size,
            disk_expiry_s=self.kv_dir_expiry,
            mooncake=transport is Transport.MOONCAKE,
            security=security,
        )


@dataclass(frozen=True)
class SecurityFlags:
    cluster_token_file: Annotated[
        Path | None, file_option("The secret that the services share. A missing file is made.")
    ] = None
    tls_cert: Annotated[str | None, file_option("This service's certificate chain, in PEM. It turns TLS on.")] = None
    tls_key: Annotated[str | None, file_option("The certificate's private key, in PEM.")] = None
    tls_ca: Annotated[str | None, file_option("The authority that services check each other against, in PEM.")] = None

    def config(self, default_token: Callable[[], str]) -> Security:
        token = chosen_token(self.cluster_token_file) or default_token()
        security = Security(token, self.tls_cert, self.tls_key, self.tls_ca)
        check_tls(security)
        return security
