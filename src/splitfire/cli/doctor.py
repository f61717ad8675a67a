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
    batch_invariant: options.BatchInvariant = WorkerConfig.batch_invariant,
    weights: options.Weights = WorkerConfig.weights,
    threads: options.Threads = None,
) -> None:
    """Describe this machine, check every kernel against the reference, and show what tuning has chosen."""
    for topic, text in _facts():
        print(f"{topic:<18}{text}", flush=True)
    config, warning = resolve_device(
        WorkerConfig(
            device=device,
            kernels=kernels,
            attention_backend=attention_backend,
            batch_invariant=batch_invariant,
            weights=weights,
            threads=threads,
        )
    )
    if warning:
        print(f"\n{warning}")
    gpus = range(len(find_gpus().gpus) if config.device is Device.CUDA else 1)
    configs = [replace(config, gpu=gpu) for gpu in gpus]
    failed = [name for each in configs for name in _failed_checks(each)]
    for text in dict.fromkeys(filter(None, map(_tuning, configs))):  # once for each kind of GPU
        print(f"\n{text}")
    if failed:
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
    from splitfire.kernels.choice import device_of, open_alone
    from splitfire.kernels.reference.backend import ReferenceKernels

    rig, reference = Rig(open_alone(config)), Rig(ReferenceKernels(config.threads or host.usable_cores()))
    print(f"\n{rig.kernels.name} on {device.describe() if (device := device_of(config)) else 'the CPU'}")
    for check in CHECKS:
        verdict = judge(check, rig, check.run(reference))
        print(f"  {'ok' if verdict.passed else 'FAILED':<8}{check.name:<32} {verdict.detail}", flush=True)
        if not verdict.passed:
            yield check.name


def _tuning(config: WorkerConfig) -> str:
    """Describes the winners that workers have cached for this device. Other back ends are not tuned."""
    from splitfire.kernels.choice import device_of

    if not (device := device_of(config)):
        return ""
    from splitfire.kernels.cuda.tuning.cache import TuningCache, describe_platform
    from splitfire.kernels.cuda.tuning.outcomes import report

    cache = TuningCache(describe_platform(device.torch))
    lines = list(report(cache.read(), config.batch_invariant)) or ["Nothing yet: a model's first start tunes for it"]
    return "\n  ".join([f"Tuning for {cache.platform}, in {cache.path}", *lines])
