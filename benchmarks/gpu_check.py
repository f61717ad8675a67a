"""`make gpu-check`: the GPU tests, then the benchmarks, in under 8 minutes and without a network.

It imports only the standard library, since its first job is to find out what else is there.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_packages import ROOT, environment

LIMIT_S = 465
TESTS_END_S, KERNELS_END_S = 260, 330  # so that a hang leaves time for what follows
TAIL_LINES = 60
LOGS = ROOT / "build/gpu-check"
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
FIND_GPU = "import torch; assert torch.cuda.is_available(), f'PyTorch {torch.__version__} sees 0 GPUs'"


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    seconds: float


def run_part(name, arguments, env, deadline_s, logs=LOGS):
    """Python with these arguments. The end of its output is printed, and all of it is kept."""
    started_s, path = time.monotonic(), logs / f"{name.replace(' ', '-')}.log"
    with path.open("w") as log:
        command = [sys.executable, "-u", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0)
        try:
            status = process.wait(max(deadline_s - started_s, 0))
            verdict = f"FAILED, with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED, out of time"
            process.send_signal(signal.SIGINT)  # pytest then reports on what it has run, and stacks are stopped
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            process.kill()
            process.wait()
    tail = path.read_text(errors="replace").splitlines()[-TAIL_LINES:]
    print("\n".join([f"\n=== {name}: {verdict}", *tail]), flush=True)
    return Outcome(name, verdict, time.monotonic() - started_s)


def summary(outcomes):
    """The text, and the exit status."""
    lines = [f"{each.name:<20}{each.seconds:4.0f} s  {each.verdict}" for each in outcomes]
    return "\n".join(["\n=== summary", *lines]), int(any(each.verdict != "passed" for each in outcomes))


def parts_side_by_side(model, tiny):
    """They spend most of their time compiling or writing, and take little of the GPU's memory."""
    doctor = ("-Pm", "splitfire", "doctor", "--kernels=triton", f"--device={'cpu' if tiny else 'cuda'}")
    parts = {"doctor": doctor, "checkpoint": ("benchmarks/gpu_stack.py", "write", model, *["--tiny"] * tiny)}
    if tiny:
        return parts | {"tests": ("-P", *PYTEST, "tests/device/test_flash.py")}
    for path in sorted((ROOT / "tests/kernels").glob("test_*.py")):
        if "_back_end" in path.read_text():
            parts[f"kernels {path.stem[5:]}"] = ("-P", *PYTEST, path, "-k", "triton")
    parts["back end"] = ("-P", *PYTEST, "tests/cuda", "--ignore=tests/cuda/test_compiler.py")  # which needs no GPU
    parts["flash-attn"] = ("-P", *PYTEST, "tests/device/test_flash.py")
    for name in ("grouped", "latent", "sharded"):
        parts[f"stack {name}"] = ("-P", *PYTEST, "tests/device/test_generation.py", "-k", name)
    return parts


def main():
    parser = argparse.ArgumentParser(description="Tests and measures Splitfire on this machine's GPU.")
    parser.add_argument("--tiny", action="store_true", help="rehearse in Triton's interpreter, without a GPU")
    tiny, started_s = parser.parse_args().tiny, time.monotonic()
    if (
        not tiny
        and (found := subprocess.run([sys.executable, "-c", FIND_GPU], capture_output=True, text=True)).returncode
    ):
        cause = (found.stderr.strip().splitlines() or ["Python crashed"])[-1]
        sys.exit(f"error: gpu-check needs a GPU ({cause}). `make gpu-check ARGS=--tiny` rehearses it without one")
    LOGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="splitfire-gpu-check-") as folder:
        env = environment(Path(folder, "packages")) | {"HF_HUB_OFFLINE": "1", "SPLITFIRE_CACHE_DIR": f"{folder}/cache"}
        env |= {"TRITON_INTERPRET": "1"} if tiny else {"TRITON_INTERPRET": "0", "SPLITFIRE_TEST_FULL": "1"}
        model, size, slack = Path(folder, "model"), ["--tiny"] * tiny, 4 if tiny else 1

        def run(name, arguments, end_s):
            return run_part(name, arguments, env, started_s + slack * end_s)

        parts = parts_side_by_side(model, tiny)
        with ThreadPoolExecutor(1 if tiny else len(parts)) as threads:
            outcomes = list(threads.map(lambda name: run(name, parts[name], TESTS_END_S), parts))
        outcomes.append(run("kernel speed", ["benchmarks/gpu_kernels.py", *size], KERNELS_END_S))
        outcomes.append(run("stack speed", ["benchmarks/gpu_stack.py", "measure", model, *size], LIMIT_S))
    text, status = summary(outcomes)
    print(f"{text}\nThe whole output is in {os.path.relpath(LOGS)}.")
    sys.exit(status)


if __name__ == "__main__":
    main()
