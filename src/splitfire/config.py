"""Each service's settings, with their defaults. The commands fill them from flags and the environment."""

import dataclasses
from dataclasses import dataclass, field
from enum import EnumType, StrEnum
from itertools import repeat
from typing import Any, TypeVar, cast, get_args, get_origin

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LOOPBACK = "127.0.0.1"
# Fixed, so that the four bare commands find each other on one host; below the ephemeral port range.
STANDALONE_PORTS = {"prefill": 8101, "decode": 8102, "kvstore": 8103}
STANDALONE_ADDRESSES = {role: f"{LOOPBACK}:{port}" for role, port in STANDALONE_PORTS.items()}
MIB = 1 << 20
GIB = 1 << 30
USUAL_STORE_BYTES = 2 * GIB  # the most that a store beside CPU workers takes by default
USUAL_WEIGHT_CACHE_BYTES = 64 * GIB
MAX_STORES = 64  # on one host
MAX_WORKERS = 64  # the ranks that one launcher starts: each has a seat on the core board
DRAIN_TIMEOUT_S = 20.0  # how long requests may go on after SIGTERM
TUNING_TIME_S, MAX_TUNING_TIME_S = 180.0, 600.0  # ranks wait no more than 15 minutes for each other
USUAL_LORA_SLOTS, USUAL_LORA_RANK, MAX_LORA_RANK = 8, 16, 512
SPECULATE_OFF, SPECULATE_NGRAM = "off", "ngram"
DRAFT_ROWS = 32  # extra rows of logits for draft tokens, which also use the rows of empty batch slots


class WeightFormat(StrEnum):
    PACKED = "packed"
    DENSE = "dense"


class Dtype(StrEnum):
    AUTO = "auto"  # the checkpoint's
    BFLOAT16 = "bfloat16"  # rounds a text encoder's matrices, and changes no other model


class KvCacheDtype(StrEnum):
    AUTO = "auto"  # the back end's own: bf16, or fp32 on the reference
    FP8 = "fp8"
    INT8 = "int8"


class KernelChoice(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    TRITON = "triton"
    REFERENCE = "reference"


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class AttentionBackend(StrEnum):
    TRITON = "triton"
    FLASH_ATTN = "flash-attn"


class RunnerKind(StrEnum):
    AUTO = "auto"
    GENERATE = "generate"
    POOLING = "pooling"  # an embedder or a reranker


class Transport(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    GRPC = "grpc"
    MOONCAKE = "mooncake"


@dataclass(frozen=True)
class ParallelLayout:
    """A worker's parallel layout: how its model is spread over its ranks."""

    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False  # a stage's ranks each take whole experts, rather than a slice of every one
    row_parallel: bool = False  # output projections are split by input, and all-reduced. `worker_layout` sets it

    @property
    def ranks(self) -> int:
        return self.tp * self.pp


@dataclass(frozen=True)
class LoraSlots:
    """A worker's room for LoRA adapters. With no slots, it takes none."""

    count: int = 0  # of different adapters in one step
    rank: int = 0  # the highest


NO_LORA = LoraSlots()


@dataclass(frozen=True)
class Security:
    """The credentials with which services authenticate each other."""

    cluster_token: str | None = field(default=None, repr=False)
    tls_cert: str | None = None  # paths of PEM files
    tls_key: str | None = None
    tls_ca: str | None = None
    internal_tls: bool = True  # False: the certificate is for the gateway's public ports alone


@dataclass(frozen=True)
class ModelConfig:
    """The gateway's settings for one model."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    runner: RunnerKind = RunnerKind.AUTO  # a model of another kind is refused
    served_model_names: tuple[str, ...] = ()  # its name in the API, and then its aliases. With none, that is `model`
    chat_template: str | None = None  # a file's path, or the template itself
    tool_call_parser: str | None = None  # None: the format that the template shows
    reasoning_parser: str | None = None  # None: the markers that the template shows
    template_defaults: dict[str, Any] = field(default_factory=dict, hash=False)  # a request's variables beat these
    generation_config: str = "auto"  # the model's own, "vllm" for none, or a folder with a generation_config.json
    generation_overrides: dict[str, Any] = field(default_factory=dict, hash=False)
    seed: int | None = None  # of the seeds that requests without one are given, in their order of arrival
    prefix_caching: bool = True
    # With fewer uncached tokens, a prompt goes straight to decode. None: from the decode workers' speed.
    min_prefill_tokens: int | None = None
    max_queued_requests: int | None = None  # sequences that wait beyond those that run; None: from worker capacity
    queue_timeout_s: float = 60.0  # how long a request waits while there is no decode worker
    max_images: int = 999  # in one request
    max_lora_rank: int = 0  # 0: it takes no adapters
    lora_modules: dict[str, str] = field(default_factory=dict, hash=False)  # each adapter's folder, by its name
    runtime_lora_updating: bool = False  # whether an operator may load and unload adapters

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_model_names or (self.model,)

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass(frozen=True)
class ApiKey:
    """An API key, and its tenant's settings."""

    secret: str = field(repr=False)
    name: str | None = None  # keys with the same one are one tenant
    weight: float = 1.0
    max_requests: int | None = None  # in flight at once
    tokens_per_minute: int | None = None


@dataclass(frozen=True)
class KeyFile:
    keys: tuple[ApiKey, ...] = ()  # as the command read them
    path: str | None = None  # where they can be read again


@dataclass(frozen=True)
class GatewayConfig:
    models: tuple[ModelConfig, ...] = (ModelConfig(),)  # no two share a name
    model_defaults: ModelConfig = ModelConfig()  # for a model that only its workers announce, whatever its names
    host: str = LOOPBACK
    port: int = 8000
    grpc_port: int = 50051
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    kvstore: tuple[str, ...] = ()
    responses_store_bytes: int = 256 * MIB  # for the Responses API's stored responses; 0: none are kept
    allowed_media_domains: tuple[str, ...] = ()  # lower-case hosts with no port, from which images may be fetched
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # from flags and variables
    key_file: KeyFile = KeyFile()
    allowed_origins: tuple[str, ...] = ()  # lower-case scheme://host[:port] with no default port, or "*"
    # Lower-case names with no port, or "*". With no API keys, the Host header must be one of them, localhost or an IP
    # address. With none, that check applies only on loopback.
    allowed_hosts: tuple[str, ...] = ()
    security: Security = Security()
    is_restart: bool = False  # `serve` replaces a gateway that has died, so a model or an adapter may be left out


@dataclass(frozen=True)
class WorkerConfig:
    model: str = DEFAULT_MODEL
    revision: str | None = None
    runner: RunnerKind = RunnerKind.AUTO
    served_model_names: tuple[str, ...] = ()  # the name that it announces, and then the aliases; none if none was given
    host: str = LOOPBACK
    port: int = 0
    kvstore: tuple[str, ...] = ()
    kv_transport: Transport = Transport.AUTO
    max_model_len: int | None = None  # None: the model's own
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None  # None: the role's own
    kv_cache_bytes: int | None = None  # None: sized from the free memory
    kv_cache_dtype: KvCacheDtype = KvCacheDtype.AUTO
    weights: WeightFormat = WeightFormat.PACKED
    dtype: Dtype = Dtype.AUTO
    quantisation: str | None = None  # int8 or int4, or the method of a checkpoint that is already quantised
    lora: LoraSlots = NO_LORA
    language_model_only: bool = False  # leave the vision tower out
    weight_cache_bytes: int | None = None  # None: the usual, or more for GPUs. 0 turns the cache off
    kernels: KernelChoice = KernelChoice.AUTO
    device: Device = Device.AUTO
    gpu: int = 0  # rank 0's; the ranks that it starts take the GPUs after it
    gpu_memory_utilization: float = 0.95
    attention_backend: AttentionBackend = AttentionBackend.TRITON
    batch_invariant: bool = True  # False: a GPU may use the fastest kernels, whatever their bits
    tuning_time_s: float | None = None  # None: TUNING_TIME_S on a GPU, and none in Triton's interpreter
    speculate: str = SPECULATE_OFF  # or SPECULATE_NGRAM, or a draft model
    async_scheduling: bool | None = None  # None: only on a GPU
    threads: int | None = None  # None: every core that the process may use
    layout: ParallelLayout = ParallelLayout()
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    security: Security = Security()
    # Workers that one launcher starts inherit a page of shared memory, through which they lend each other cores.
    core_board_fd: int | None = None
    core_board_seat: int = 0  # rank 0's; the other ranks take the seats after it
    host_workers: int = 2  # how many share the free memory; one that starts alone leaves room for a second
    kv_room_bytes: int | None = None  # where several models share a host: its part of that, for a default KV pool

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in (SPECULATE_OFF, SPECULATE_NGRAM) else self.speculate

    @property
    def max_outputs(self) -> int:
        """The most rows of logits that one step may need."""
        return self.max_num_seqs + (0 if self.speculate == SPECULATE_OFF else DRAFT_ROWS)


@dataclass(frozen=True)
class StoreConfig:
    host: str = LOOPBACK
    port: int = 0
    memory_bytes: int | None = None  # None: sized from the free memory
    most_default_bytes: int | None = None  # the limit of that. A store alone knows no model, and has none
    lease_s: float = 10.0  # how long a dead client can keep blocks from eviction
    disk_folder: str | None = None
    disk_bytes: int | None = None  # None: sized from the free space
    disk_expiry_s: float = 7 * 24 * 3600.0  # a block that is unused for this long is deleted from disk
    mooncake: bool = False
    host_stores: int = 1  # how many share the free memory and space
    number: int | None = 1  # among those, which chooses its part of the folder; None: the first that is free
    security: Security = Security()


Config = TypeVar("Config")


def config_from_json(kind: type[Config], values: Any) -> Config:
    """Rebuilds a config, or a part of one, that a parent process sent as JSON, which has neither enums nor tuples."""
    rebuilt = values
    if dataclasses.is_dataclass(kind):
        fields: Any = dataclasses.fields(kind)
        rebuilt = kind(**{each.name: config_from_json(each.type, values[each.name]) for each in fields})
    elif get_origin(kind) is tuple:
        kinds = get_args(kind)
        rebuilt = tuple(map(config_from_json, repeat(kinds[0]) if kinds[-1] is ... else kinds, values))
    elif isinstance(kind, EnumType):
        rebuilt = kind(values)
    return cast(Config, rebuilt)
