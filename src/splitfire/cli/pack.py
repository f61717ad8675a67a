"""`splitfire pack` and `splitfire unpack`."""

import re
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from splitfire.cli.options import Quantization, Revision
from splitfire.errors import ConfigError

if TYPE_CHECKING:
    from splitfire.loading.packed.packing import Progress, Report, Saving

Target = Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder to create.", show_default=False)]


def pack(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.", show_default=False)],
    target: Target,
    revision: Revision = None,
    quantization: Quantization = None,
) -> None:
    """Compress a model's weights into a folder that `serve` accepts: without loss, or with --quantization."""
    from splitfire.loading.packed.packing import pack_folder
    from splitfire.loading.packed.staging import check_vacant
    from splitfire.loading.source import names_gguf, resolve_model

    if names_gguf(model):
        raise ConfigError(f"{model} is a GGUF, which is served as it is: `pack` takes a safetensors checkpoint")
    check_vacant(target)  # before a long download
    source = resolve_model(model, revision)
    with _working("Packing") as progress:
        if quantization:
            from splitfire.loading.rounded_folder import write_rounded_folder

            report = write_rounded_folder(source, target, quantization, progress)
        else:
            report = pack_folder(source, target, progress)
    _print_report(report, target)
    if quantization:
        typer.echo(f"Its weights are rounded to {quantization}. Keep the original: `unpack` cannot restore it.")


def unpack(
    source: Annotated[Path, typer.Argument(metavar="PACKED", help="A folder that `pack` made.", show_default=False)],
    target: Target,
) -> None:
    """Restore a packed model's original files, byte for byte."""
    from splitfire.loading.packed.packing import unpack_folder

    with _working("Unpacking") as progress:
        report = unpack_folder(source, target, progress)
    _print_report(report, target)


@contextmanager
def _working(title: str) -> Iterator["Progress"]:
    """Shows a bar, and makes SIGTERM unwind as Ctrl-C does, so that the unfinished folder is removed."""
    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, console=Console(stderr=True))
    task = bar.add_task(title)

    def show(done_bytes: int, total_bytes: int) -> None:
        bar.update(task, completed=done_bytes, total=total_bytes)
        bar.start()  # not earlier: a refusal should be the only line

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield show
    finally:
        signal.signal(signal.SIGTERM, previous)
        if bar.live.is_started:
            bar.stop()


def _print_report(report: "Report", target: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    numbers = (Column(title, justify="right", no_wrap=True) for title in ("Original MB", "Packed MB", "Saved"))
    table = Table(Column("Weights", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)

    def add_row(name: str, savings: Sequence["Saving"]) -> None:
        original = sum(saving.original_bytes for saving in savings)
        packed = sum(saving.packed_bytes for saving in savings)
        saved = f"{1 - packed / original:.2%}" if original else ""
        table.add_row(Text(name), f"{original / 1e6:,.2f}", f"{packed / 1e6:,.2f}", saved)

    kinds = defaultdict(list)  # every layer's, and every expert's, together
    for tensor in report.tensors:
        kinds[re.sub(r"\b\d+\b", "*", tensor.name).removeprefix("model.")].append(tensor)
    for kind in sorted(kinds):
        add_row(kind, kinds[kind])
    table.add_section()
    add_row("All weight files", report.files)
    Console().print(table)
    if report.left_out:
        typer.echo(f"Left out: {', '.join(report.left_out)}")
    typer.echo(f"Wrote {target}")
