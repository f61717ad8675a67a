"""`splitfire serve`: the whole stack as local processes."""

from dataclasses import replace
from typing import Annotated

import typer

from splitfire.cli import options
from splitfire.cli.launcher import MAX_WORKERS, StackConfig, launch
from splitfire.config import DEFAULT_MODEL, GatewayConfig, Shape, StoreConfig, WorkerConfig


def serve(
    model: options.Model = DEFAULT_MODEL,
    host: options.Host = GatewayConfig.host,
    port: options.HttpPort = GatewayConfig.port,
    grpc_port: options.GrpcPort = GatewayConfig.grpc_port,
    prefill_workers: Annotated[
        int, typer.Option(min=0, max=MAX_WORKERS, metavar="N", help="Prefill workers. With 0, decode does both.")
    ] = 1,
    decode_workers: Annotated[int, typer.Option(min=1, max=MAX_WORKERS, metavar="N", help="Decode workers.")] = 1,
    revision: options.Revision = None,
    served_model_name: options.ServedModelName = None,
    chat_template: options.ChatTemplate = None,
    min_prefill_tokens: options.MinPrefillTokens = GatewayConfig.min_prefill_tokens,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: options.MaxNumSeqs = WorkerConfig.max_num_seqs,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    kv_cache_memory: options.KvCacheMemory = None,
    kv_store_memory: options.KvStoreMemory = None,
    kv_transport: options.KvTransport = WorkerConfig.kv_transport,
    weights: options.Weights = WorkerConfig.weights,
    weight_cache_size: options.WeightCacheSize = WorkerConfig.weight_cache_bytes,
    kernels: options.Kernels = WorkerConfig.kernels,
    threads: options.Threads = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    pipeline_parallel_size: options.PipelineParallelSize = 1,
    enable_expert_parallel: options.EnableExpertParallel = False,
    prefill_tp: options.RoleTp = None,
    prefill_pp: options.RolePp = None,
    decode_tp: options.RoleTp = None,
    decode_pp: options.RolePp = None,
) -> None:
    """Serve a model: the gateway, the workers and the KV store, as local processes."""
    gateway = GatewayConfig(
        model=model,
        revision=revision,
        served_model_name=served_model_name or model,
        chat_template=chat_template,
        host=host,
        port=port,
        grpc_port=grpc_port,
        min_prefill_tokens=min_prefill_tokens,
    )
    worker = WorkerConfig(
        kv_transport=kv_transport,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_bytes=kv_cache_memory,
        weights=weights,
        weight_cache_bytes=weight_cache_size,
        kernels=kernels,
        threads=threads,
    )
    prefill, decode = (
        replace(worker, shape=Shape(tp or tensor_parallel_size, pp or pipeline_parallel_size, enable_expert_parallel))
        for tp, pp in ((prefill_tp, prefill_pp), (decode_tp, decode_pp))
    )
    workers = (("prefill", prefill),) * prefill_workers + (("decode", decode),) * decode_workers
    launch(StackConfig(gateway, workers, StoreConfig(memory_bytes=kv_store_memory)))
