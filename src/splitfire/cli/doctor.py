"""`splitfire doctor`: what this machine has, and whether each kernel is right on it."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import typer

from splitfire import host
from splitfire.cli import options
from splitfire.config import Device, WorkerConfig
from splitfire.devices import find_gpus, resolve_device
from splitfire.sizes import format_size

_LIBRARIES = ("splitfire", "torch", "triton", "flash-attn", "numpy", "grpcio", "tokenizers")


def doctor(
    device: options.DeviceChoice = WorkerConfig.device,
    kernels: options.Kernels = WorkerConfig.kernels,
    attention_backend: options.Attention = WorkerConfig.attention_backend,
    weights: options.Weights = WorkerConfig.weights,
    threads: options.Threads = None,
) -> None:
    """Describe this machine, and check every kernel against the reference."""
    for topic, text in _facts():
        print(f"{topic:<18}{text}", flush=True)
    config, warning = resolve_device(
        WorkerConfig(
            device=device, kernels=kernels, attention_backend=attention_backend, weights=weights, threads=threads
        )
    )
    if warning:
        print(f"\n{warning}")
    gpus = range(len(find_gpus().gpus) if config.device is Device.CUDA else 1)
    if failed := [name for gpu in gpus for name in _failed_checks(replace(config, gpu=gpu))]:
        from splitfire.kernels.checks.quick import reference_flags

        names = "; ".join(dict.fromkeys(failed))
        print(f"\nerror: wrong kernels: {names}. To serve without them, use {reference_flags(config)}", file=sys.stderr)
        raise typer.Exit(1)
    print("\nEvery kernel agrees with the reference.")


def _facts() -> Iterator[tuple[str, str]]:
    from splitfire.kernels.cpu.abi import supported_instruction_sets

    yield "System", f"{platform.platform()}, Python {platform.python_version()}"
    yield "CPU", f"{host.cpu_name()}, {host.usable_cores()} usable cores"
    try:
        yield "Instruction sets", ", ".join(supported_instruction_sets())
    except OSError as error:
        yield "Instruction sets", f"unknown, since the native kernels are missing ({error})"
    yield "Memory", f"{format_size(host.available_memory_bytes())} available"
    for index, gpu in enumerate(find_gpus().gpus):
        major, minor = gpu.capability
        yield f"GPU {index}", f"{gpu.name}, {format_size(gpu.memory_bytes)}, compute capability {major}.{minor}"
    if find_gpus().obstacle:
        yield "GPUs", find_gpus().obstacle
    yield "Libraries", ", ".join(f"{name} {_version(name)}" for name in _LIBRARIES)


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "(absent)"


def _failed_checks(config: WorkerConfig) -> Iterator[str]:
    from splitfire.kernels.checks.cases import CHECKS
    from splitfire.kernels.checks.rig import Rig
    from splitfire.kernels.checks.verdict import judge
    from splitfire.kernels.choice import device_of, open_kernels
    from splitfire.kernels.reference.backend import ReferenceKernels

    rig, reference = Rig(open_kernels(config)), Rig(ReferenceKernels(config.threads or host.usable_cores()))
    print(f"\n{rig.kernels.name} on {device.describe() if (device := device_of(config)) else 'the CPU'}")
    for check in CHECKS:
        verdict = judge(check, rig, check.run(reference))
        print(f"  {'ok' if verdict.passed else 'FAILED':<8}{check.name:<30}{verdict.detail}", flush=True)
        if not verdict.passed:
            yield check.name
