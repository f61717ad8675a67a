"""The commands that run one service each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from splitfire.cli import options
from splitfire.cli.groups import OneModel, with_groups
from splitfire.cli.values import MAX_PORT
from splitfire.config import MAX_STORES, STANDALONE_ADDRESSES, STANDALONE_PORTS, StoreConfig, Transport, WorkerConfig
from splitfire.errors import ConfigError
from splitfire.launcher.child import run_role
from splitfire.process.credentials import users_token

PrefillAddresses = Annotated[
    str, typer.Option(metavar="ADDRESSES", help="The prefill workers as HOST:PORT,HOST:PORT, @FILE or none.")
]
DecodeAddresses = Annotated[
    str,
    typer.Option(metavar="ADDRESSES", help="The decode workers as HOST:PORT,HOST:PORT or @FILE. An embedder has none."),
]
StoreAddresses = Annotated[
    str, typer.Option(metavar="ADDRESSES", help="The KV stores as HOST:PORT,HOST:PORT, @FILE or none.")
]


@with_groups
def gateway(
    models: Sequence[OneModel],
    shared: options.ModelFlags,
    flags: options.GatewayFlags,
    model_flags: options.GatewayModelFlags,
    security: options.SecurityFlags,
    prefill: PrefillAddresses = STANDALONE_ADDRESSES["prefill"],
    decode: DecodeAddresses = STANDALONE_ADDRESSES["decode"],
    kvstore: StoreAddresses = STANDALONE_ADDRESSES["kvstore"],
) -> None:
    """Run only the gateway: the HTTP and gRPC API server."""
    config = replace(
        flags.config(shared, model_flags, models, security.config(users_token)),
        prefill=_addresses("--prefill", prefill),
        decode=_addresses("--decode", decode),
        kvstore=_addresses("--kvstore", kvstore),
    )
    if not (config.decode and (config.prefill or decode != STANDALONE_ADDRESSES["decode"])):
        from splitfire.loading.source import resolve_model
        from splitfire.models.families import generates

        for model in config.models:
            role = "decode" if generates(resolve_model(model.model, model.revision, weights=False)) else "prefill"
            if not getattr(config, role):
                raise ConfigError(f"--{role} needs at least one worker's HOST:PORT")
    run_role("gateway", config)


def _worker_command(role: str, summary: str) -> Callable[..., object]:
    def command(
        shared: options.ModelFlags,
        flags: options.WorkerFlags,
        security: options.SecurityFlags,
        host: options.Host = WorkerConfig.host,
        port: options.GrpcPort = STANDALONE_PORTS[role],
        kvstore: StoreAddresses = STANDALONE_ADDRESSES["kvstore"],
    ) -> None:
        config = flags.config(shared, security.config(users_token))
        run_role(role, replace(config, host=host, port=port, kvstore=_addresses("--kvstore", kvstore)))

    command.__doc__ = summary
    return with_groups(command)


prefill = _worker_command("prefill", "Run only a prefill worker, which computes prompts' KV, or embeds and reranks.")
decode = _worker_command("decode", "Run only a decode worker, which generates tokens.")


@with_groups
def kvstore(
    flags: options.StoreFlags,
    security: options.SecurityFlags,
    host: options.Host = StoreConfig.host,
    port: options.GrpcPort = STANDALONE_PORTS["kvstore"],
    kv_transport: Annotated[
        Transport, typer.Option(help="With mooncake, workers may use that too. Its ports have no authentication.")
    ] = Transport.AUTO,
    kv_stores: Annotated[
        int, typer.Option(min=1, max=MAX_STORES, metavar="N", help="How many stores share this host and --kv-dir.")
    ] = 1,
) -> None:
    """Run only the KV store, which workers pass KV through."""
    config = flags.config(kv_transport, security.config(users_token))
    run_role("kvstore", replace(config, host=host, port=port, host_stores=kv_stores, number=None))


def _addresses(flag: str, text: str) -> tuple[str, ...]:
    addresses = [] if text == "none" else text.replace(",", " ").split()
    for address in addresses:
        if address.startswith("@"):  # the service reads it, again and again
            continue
        host, _, port = address.rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and 0 < int(port) <= MAX_PORT):
            raise ConfigError(f"{flag} takes HOST:PORT, not {address!r}")
    return tuple(dict.fromkeys(addresses))
