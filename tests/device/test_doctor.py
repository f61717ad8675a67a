"""`splitfire doctor`, and the checks that a worker runs as it starts."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from splitfire.config import Device, KernelChoice, KvCacheDtype, WorkerConfig
from splitfire.errors import ConfigError, SplitfireError
from splitfire.kernels.checks import quick
from splitfire.kernels.checks.cases import CHECKS, ModelMatrix, model_checks
from splitfire.kernels.choice import ISA_VARIABLE, open_kernels
from splitfire.kernels.cpu.abi import supported_instruction_sets
from splitfire.kernels.cpu.backend import NativeKernels
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.shapes import MatrixShape
from support.cli import invoke
from support.completions import generate, request_of
from support.gpu import DEVICE, TritonKernels
from support.gpu_candidates import CACHES, FORMATS
from support.models import servable_model
from support.stack import FREE_PORTS, run, serve

OPERATIONS = [
    "embed", "norm", "add", "linear", "rope", "write_kv", "attend", "route", "experts", "take_rows",
    "gated_deltanet", "gate", "gather", "layer_norm", "dense", "attend_segments", "pool",
]  # fmt: skip
# Every process that imports the native back end gets a RoPE that ignores the interleaving.
BREAKAGE = """
from splitfire.kernels.cpu.backend import NativeKernels
rope = NativeKernels.rope
NativeKernels.rope = lambda self, x, table, interleaved, out: rope(self, x, table, False, out)
"""


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_the_native_kernels_are_healthy(isa):
    outcome = invoke("doctor", "--device=cpu", env={ISA_VARIABLE: isa})
    assert outcome.status == 0, outcome
    assert f"native-{isa} on the CPU" in outcome.stdout and outcome.stdout.count("  ok  ") == len(CHECKS)
    assert all(topic in outcome.stdout for topic in ("CPU", "Instruction sets", "GPU", "torch 2."))


def test_a_wrong_kernel_and_one_that_raises_are_both_named(monkeypatch):
    linear = NativeKernels.linear
    monkeypatch.setattr(NativeKernels, "linear", lambda self, x, matrix, out, bias: linear(self, x, matrix, out))
    monkeypatch.setattr(NativeKernels, "take_rows", lambda *_: 1 / 0)
    outcome = invoke("doctor", "--device=cpu")
    assert outcome.status == 1 and "FAILED  take_rows" in outcome.stdout and "ZeroDivisionError" in outcome.stdout
    assert "wrong kernels: linear; linear, gated;" in outcome.stderr and "--kernels reference" in outcome.stderr
    assert "ok      experts" in outcome.stdout


def test_the_stored_answers_are_the_references():
    answers, hint = quick.reference_answers(), "run python -m splitfire.kernels.checks.quick"
    with np.load(quick.ANSWERS) as stored:
        assert set(stored) == set(answers), hint
        for name, values in answers.items():
            np.testing.assert_allclose(stored[name], values, rtol=1e-5, atol=1e-5, err_msg=hint)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_quick_form_sees_a_kernel_that_does_nothing(monkeypatch, operation):
    monkeypatch.setattr(NativeKernels, operation, lambda *_, **__: None)
    with pytest.raises(SplitfireError, match=rf"the kernel '[^']*\b{operation}\b"):
        quick.check_at_start(WorkerConfig(), open_kernels(WorkerConfig()), has_encoder=True)


@pytest.mark.parametrize("operation", ["import_page", "export_page"])
def test_the_quick_form_sees_a_page_copy_that_does_nothing(monkeypatch, operation):
    real_copier = NativeKernels.copier

    def copier(kernels, cache):
        real = real_copier(kernels, cache)
        copies = {"import_page": real.import_page, "export_page": real.export_page}
        return SimpleNamespace(**copies | {operation: lambda *_: None})

    monkeypatch.setattr(NativeKernels, "copier", copier)
    with pytest.raises(SplitfireError, match=r"the kernel 'copier' .*\(error "):
        quick.check_at_start(WorkerConfig(), open_kernels(WorkerConfig()))


def test_a_worker_checks_the_kernels_of_its_own_kv_type(monkeypatch):
    attend = NativeKernels.attend

    def broken_for_fp8(kernels, cache, *arguments):
        if cache.shape.dtype is not KvCacheDtype.FP8:
            attend(kernels, cache, *arguments)

    monkeypatch.setattr(NativeKernels, "attend", broken_for_fp8)
    int8, fp8 = (WorkerConfig(kv_cache_dtype=each) for each in (KvCacheDtype.INT8, KvCacheDtype.FP8))
    quick.check_at_start(int8, open_kernels(int8))
    with pytest.raises(SplitfireError, match="the kernel 'attend, fp8'"):
        quick.check_at_start(fp8, open_kernels(fp8))


@pytest.mark.full
def test_a_broken_kernel_stops_a_worker_and_the_flag_that_it_names_works(tmp_path, monkeypatch):
    model = servable_model("llama", tmp_path / "model")
    (tmp_path / "sitecustomize.py").write_text(BREAKAGE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    stopped = run("serve", model, *FREE_PORTS, "--device=cpu")
    assert stopped.returncode == 1
    assert "the kernel 'rope' of native-" in stopped.stderr and "and --kernels reference serves" in stopped.stderr
    with serve("--kernels", "reference", "--prefill-workers=0", model=model) as stack:
        assert len(generate(stack, [request_of([1, 2, 3], 2)])[0].token_ids) == 2


def test_on_a_gpu_the_flags_that_it_names_beat_the_variables(show_gpus):
    show_gpus("0")
    flags = quick.reference_flags(WorkerConfig(device=Device.CUDA, kernels=KernelChoice.TRITON)).split()
    outcome = invoke("doctor", *flags, env={"SPLITFIRE_DEVICE": "cuda"})
    assert outcome.status == 0 and "reference on the CPU" in outcome.stdout and "Card 0, 80GiB" in outcome.stdout


def test_the_triton_kernels_pass_the_quick_form_which_has_prompts_streams_and_split_sums(monkeypatch):
    launch, grids = Launcher.__call__, []

    def noting(self, kernel, grid, *arguments, **options):
        grids.append((kernel.__name__, grid))
        launch(self, kernel, grid, *arguments, **options)

    monkeypatch.setattr(Launcher, "__call__", noting)
    quick.check_at_start(config := triton_config(), open_kernels(config), has_encoder=True)
    assert {"attend_prefill", "attend_spans", "segment_attention"} <= dict(grids).keys()
    assert any(name == "matmul" and grid[2] > 1 for name, grid in grids)


def triton_config():
    return WorkerConfig(device=Device(DEVICE.partition(":")[0]), kernels=KernelChoice.TRITON, threads=1)


def checks_of(name):
    if name in CACHES:
        return model_checks([], [CACHES[name][0]] * 2)
    dtype = np.dtype(name if name.startswith("float") else "bfloat16")
    shape = MatrixShape(4096, 768, 8, True, **FORMATS[name])
    return model_checks([ModelMatrix(shape, dtype, is_routed) for is_routed in (False, True, True)], [])


@pytest.mark.full
@pytest.mark.parametrize("name", [*FORMATS, *CACHES])
def test_the_triton_kernels_pass_the_checks_of_any_models_formats(monkeypatch, name):
    monkeypatch.setattr(quick, "QUICK", [])
    quick.check_at_start(config := triton_config(), kernels := open_kernels(config), own_checks=checks_of(name))
    assert not kernels.launcher.dropped and len(checks_of(name)) == (1 if name in CACHES else 2)


@pytest.mark.parametrize(
    ("name", "kernel", "constant", "dropped"),
    [
        ("rotated_int4", "matmul", ("HEIGHT", 64), {("matmul", "64x16x256-s3"), ("experts", "64x16x256-s3")}),
        ("kv-128", "attend_spans", ("num_stages", 5), {("decode", "64-w4-s5")}),
    ],
)
def test_a_tiling_that_would_give_the_tuner_a_wrong_truth_is_dropped(monkeypatch, name, kernel, constant, dropped):
    launch = Launcher.__call__

    def idle(self, function, grid, *arguments, **options):
        if function.__name__ != kernel or constant not in options.items():
            launch(self, function, grid, *arguments, **options)

    monkeypatch.setattr(Launcher, "__call__", idle)
    monkeypatch.setattr(quick, "QUICK", [])
    quick.check_at_start(config := triton_config(), kernels := open_kernels(config), own_checks=checks_of(name))
    assert kernels.launcher.dropped == dropped


@pytest.mark.parametrize("flag", ["--batch-invariant", "--no-batch-invariant"])
def test_the_triton_kernels_pass_the_check_of_collectives(monkeypatch, flag):
    monkeypatch.setattr("splitfire.kernels.checks.cases.CHECKS", [each for each in CHECKS if each.name == "all_reduce"])
    outcome = invoke("doctor", f"--device={DEVICE.partition(':')[0]}", "--kernels=triton", flag)
    assert outcome.status == 0 and "error 0.0e+00" in outcome.stdout and "only without" not in outcome.stdout, outcome


def test_an_interpreter_that_numpy_has_broken_is_refused(monkeypatch):
    monkeypatch.setattr("splitfire.kernels.cuda.launcher.INTERPRETED", SimpleNamespace(value=True))
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setattr(np, "__version__", "2.3.5")
    TritonKernels("cpu")
    monkeypatch.setattr(np, "__version__", "2.4.0")
    with pytest.raises(ConfigError, match=r"numpy<2\.4"):
        TritonKernels("cpu")


def test_the_quick_form_needs_no_torch():
    code = (
        "import sys; from splitfire.kernels.checks.quick import *;"
        "check_at_start(WorkerConfig(), open_alone(WorkerConfig())); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-Pc", code], check=True)
