"""`splitfire serve`: the whole stack as local processes."""

from dataclasses import replace
from typing import Annotated

import typer

from splitfire.cli import options
from splitfire.config import LOOPBACK, MAX_STORES, Security
from splitfire.launcher.launcher import MAX_WORKERS, StackConfig, launch
from splitfire.process.credentials import new_token
from splitfire.rpc.tls import check_mutual_tls


@options.with_groups
def serve(
    shared: options.ModelFlags,
    gateway_flags: options.GatewayFlags,
    worker_flags: options.WorkerFlags,
    store_flags: options.StoreFlags,
    security_flags: options.SecurityFlags,
    prefill_workers: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MAX_WORKERS,
            metavar="N",
            help="Prefill workers. With 0, decode does both.",
            show_default="1, if there are GPUs enough",
        ),
    ] = None,
    decode_workers: Annotated[int, typer.Option(min=1, max=MAX_WORKERS, metavar="N", help="Decode workers.")] = 1,
    kv_stores: Annotated[int, typer.Option(min=1, max=MAX_STORES, metavar="N", help="KV stores.")] = 1,
    prefill_tp: options.RoleTp = None,
    prefill_pp: options.RolePp = None,
    decode_tp: options.RoleTp = None,
    decode_pp: options.RolePp = None,
) -> None:
    """Serve a model: the gateway, the workers and the KV store, as local processes."""
    public = inner = security_flags.config(new_token)
    if inner.tls_ca:
        check_mutual_tls(inner, LOOPBACK)
    elif inner.tls_cert:
        # A public certificate does not name the loopback address, and this traffic never leaves the host.
        public, inner = replace(public, internal_tls=False), Security(inner.cluster_token)
    prefill = worker_flags.config(shared, inner, prefill_tp, prefill_pp)
    decode = worker_flags.config(shared, inner, decode_tp, decode_pp)
    asked = prefill_workers is not None
    workers = (("prefill", prefill),) * (1 if prefill_workers is None else prefill_workers) + (
        ("decode", decode),
    ) * decode_workers
    store = replace(store_flags.config(worker_flags.kv_transport, inner), host_stores=kv_stores)
    launch(StackConfig(gateway_flags.config(shared, public), workers, store, asked))
