"""The commands that run one service each."""

from collections.abc import Callable
from typing import Annotated

import typer

from splitfire.cli import options
from splitfire.cli.child import run_role
from splitfire.config import DEFAULT_MODEL, LOOPBACK, GatewayConfig, Shape, StoreConfig, WorkerConfig
from splitfire.errors import ConfigError

# Fixed, so that the four bare commands find each other on one host; below the range that systems lend out.
PORTS = {"prefill": 8101, "decode": 8102, "kvstore": 8103}
ADDRESSES = {role: f"{LOOPBACK}:{port}" for role, port in PORTS.items()}

PrefillAddresses = Annotated[
    str, typer.Option(metavar="ADDRESSES", help="The prefill workers as HOST:PORT,HOST:PORT, or none.")
]
DecodeAddresses = Annotated[str, typer.Option(metavar="ADDRESSES", help="The decode workers as HOST:PORT,HOST:PORT.")]
StoreAddress = Annotated[str, typer.Option(metavar="ADDRESS", help="The KV store as HOST:PORT, or none.")]


def gateway(
    model: options.Model = DEFAULT_MODEL,
    host: options.Host = GatewayConfig.host,
    port: options.HttpPort = GatewayConfig.port,
    grpc_port: options.GrpcPort = GatewayConfig.grpc_port,
    prefill: PrefillAddresses = ADDRESSES["prefill"],
    decode: DecodeAddresses = ADDRESSES["decode"],
    kvstore: StoreAddress = ADDRESSES["kvstore"],
    revision: options.Revision = None,
    served_model_name: options.ServedModelName = None,
    chat_template: options.ChatTemplate = None,
    min_prefill_tokens: options.MinPrefillTokens = GatewayConfig.min_prefill_tokens,
) -> None:
    """Run only the gateway: the HTTP and gRPC front doors."""
    config = GatewayConfig(
        model=model,
        revision=revision,
        served_model_name=served_model_name,
        chat_template=chat_template,
        host=host,
        port=port,
        grpc_port=grpc_port,
        prefill=_addresses("--prefill", prefill),
        decode=_addresses("--decode", decode),
        kvstore=_store_address(kvstore),
        min_prefill_tokens=min_prefill_tokens,
    )
    if not config.decode:
        raise ConfigError("--decode needs at least one worker's HOST:PORT")
    run_role("gateway", config)


def _worker_command(role: str, summary: str) -> Callable[..., None]:
    def command(
        model: options.Model = DEFAULT_MODEL,
        host: options.Host = WorkerConfig.host,
        port: options.GrpcPort = PORTS[role],
        kvstore: StoreAddress = ADDRESSES["kvstore"],
        revision: options.Revision = None,
        max_model_len: options.MaxModelLen = None,
        max_num_seqs: options.MaxNumSeqs = WorkerConfig.max_num_seqs,
        max_num_batched_tokens: options.MaxNumBatchedTokens = None,
        kv_cache_memory: options.KvCacheMemory = None,
        kv_transport: options.KvTransport = WorkerConfig.kv_transport,
        weights: options.Weights = WorkerConfig.weights,
        weight_cache_size: options.WeightCacheSize = WorkerConfig.weight_cache_bytes,
        kernels: options.Kernels = WorkerConfig.kernels,
        threads: options.Threads = None,
        tensor_parallel_size: options.TensorParallelSize = 1,
        pipeline_parallel_size: options.PipelineParallelSize = 1,
        enable_expert_parallel: options.EnableExpertParallel = False,
    ) -> None:
        config = WorkerConfig(
            model=model,
            revision=revision,
            host=host,
            port=port,
            kvstore=_store_address(kvstore),
            kv_transport=kv_transport,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_bytes=kv_cache_memory,
            weights=weights,
            weight_cache_bytes=weight_cache_size,
            kernels=kernels,
            threads=threads,
            shape=Shape(tensor_parallel_size, pipeline_parallel_size, enable_expert_parallel),
        )
        run_role(role, config)

    command.__doc__ = summary
    return command


prefill = _worker_command("prefill", "Run only a prefill worker, which reads prompts.")
decode = _worker_command("decode", "Run only a decode worker, which writes replies.")


def kvstore(
    host: options.Host = StoreConfig.host,
    port: options.GrpcPort = PORTS["kvstore"],
    kv_store_memory: options.KvStoreMemory = None,
) -> None:
    """Run only the KV store, which workers pass KV through."""
    run_role("kvstore", StoreConfig(host=host, port=port, memory_bytes=kv_store_memory))


def _addresses(flag: str, text: str) -> tuple[str, ...]:
    addresses = [] if text == "none" else text.replace(",", " ").split()
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) <= options.MAX_PORT):
            raise ConfigError(f"{flag} takes HOST:PORT, not {address!r}")
    return tuple(dict.fromkeys(addresses))


def _store_address(text: str) -> str | None:
    addresses = _addresses("--kvstore", text)
    if len(addresses) > 1:
        raise ConfigError(f"--kvstore takes one HOST:PORT, not {len(addresses)}")
    return addresses[0] if addresses else None
