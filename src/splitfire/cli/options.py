"""The flags that several commands share. Their defaults are in `splitfire.config`."""

from typing import Annotated, Any

import typer

from splitfire.cli.sizes import format_size, parse_size
from splitfire.config import KernelChoice, Transport, WeightFormat, WorkerConfig

MAX_PORT = 65535


def _size(value: str | int) -> int:
    try:
        return parse_size(str(value))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _size_option(help_text: str, default_text: str) -> Any:
    return typer.Option(parser=_size, metavar="SIZE", help=help_text, show_default=default_text)


def _count_option(help_text: str, default_text: str | bool = True) -> Any:
    return typer.Option(min=1, metavar="N", help=help_text, show_default=default_text)


def _port_option(help_text: str) -> Any:
    return typer.Option(min=0, max=MAX_PORT, metavar="N", help=f"{help_text} 0 takes a free one.")


Model = Annotated[
    str, typer.Argument(metavar="MODEL", envvar="SPLITFIRE_MODEL", help="A Hugging Face hub id, or a folder.")
]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="The hub's branch, tag or commit.")]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")]

HttpPort = Annotated[int, _port_option("The HTTP port.")]
GrpcPort = Annotated[int, _port_option("The gRPC port.")]
ServedModelName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model's name in the API.", show_default="MODEL")
]
ChatTemplate = Annotated[
    str | None, typer.Option(metavar="TEXT", help="A Jinja template, or its file.", show_default="the model's own")
]
MinPrefillTokens = Annotated[
    int, typer.Option(min=0, metavar="N", help="A prompt with fewer uncached tokens goes straight to decode.")
]

MaxModelLen = Annotated[int | None, _count_option("The most tokens in a prompt and its reply.", "the model's own")]
MaxNumSeqs = Annotated[int, _count_option("The most sequences that a worker runs at once.")]
MaxNumBatchedTokens = Annotated[int | None, _count_option("The most tokens in one step.", "the role's own")]
Threads = Annotated[int | None, _count_option("The most threads that a worker computes on.", "the usable cores")]
KvCacheMemory = Annotated[int | None, _size_option("Each worker's KV pool.", "from the free memory")]
KvTransport = Annotated[Transport, typer.Option(help="How KV moves between workers and the store.")]
Weights = Annotated[WeightFormat, typer.Option(help="The weights' form in memory. Both give the same bits.")]
WeightCacheSize = Annotated[
    int,
    _size_option("The disk cache of prepared weights. 0 turns it off.", format_size(WorkerConfig.weight_cache_bytes)),
]
Kernels = Annotated[KernelChoice, typer.Option(help="The kernel back end. auto takes native if it was built.")]
TensorParallelSize = Annotated[int, _count_option("The ranks that split each layer of a worker.")]
PipelineParallelSize = Annotated[int, _count_option("The stages that split a worker's layers.")]
RoleTp = Annotated[int | None, _count_option("The tensor-parallel size of this role.", "--tensor-parallel-size")]
RolePp = Annotated[int | None, _count_option("The pipeline-parallel size of this role.", "--pipeline-parallel-size")]
EnableExpertParallel = Annotated[
    bool, typer.Option("--enable-expert-parallel", help="Give each rank whole experts, not a slice of every one.")
]

KvStoreMemory = Annotated[int | None, _size_option("The KV store's memory.", "from the free memory")]
