"""Each service's settings, with their defaults. The commands fill them from flags and the environment."""

from dataclasses import dataclass
from enum import StrEnum

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LOOPBACK = "127.0.0.1"
MIB = 1 << 20
GIB = 1 << 30


class WeightFormat(StrEnum):
    PACKED = "packed"
    DENSE = "dense"


class KernelChoice(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    REFERENCE = "reference"


class Transport(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    GRPC = "grpc"


@dataclass(frozen=True)
class GatewayConfig:
    model: str = DEFAULT_MODEL
    revision: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None  # a file's path, or the template itself
    host: str = LOOPBACK
    port: int = 8000
    grpc_port: int = 50051
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    kvstore: str | None = None
    min_prefill_tokens: int = 32  # with fewer uncached tokens, a prompt goes straight to decode


@dataclass(frozen=True)
class WorkerConfig:
    model: str = DEFAULT_MODEL
    revision: str | None = None
    host: str = LOOPBACK
    port: int = 0
    kvstore: str | None = None
    kv_transport: Transport = Transport.AUTO
    max_model_len: int | None = None  # None: the model's own
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None  # None: the role's own
    kv_cache_bytes: int | None = None  # None: sized from the free memory
    weights: WeightFormat = WeightFormat.PACKED
    weight_cache_bytes: int = 64 * GIB  # 0 turns the cache off
    kernels: KernelChoice = KernelChoice.AUTO
    threads: int | None = None  # None: every core that the process may use
    # Workers that one launcher starts inherit a page of shared memory, through which they lend each other cores.
    core_board_fd: int | None = None
    core_board_seat: int = 0
    host_workers: int = 2  # how many share the free memory; one that starts alone leaves room for a second


@dataclass(frozen=True)
class StoreConfig:
    host: str = LOOPBACK
    port: int = 0
    memory_bytes: int | None = None  # None: sized from the free memory
    lease_s: float = 10.0  # how long a dead client can keep blocks from eviction
