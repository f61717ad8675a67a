"""`make gpu-check`: tests and measures Splitfire on this machine's GPU, within ten minutes and without a network.

First come the jobs that are not timed. They run side by side, since they mostly compile, and Triton's cache then spares
the timed parts that work. Those follow one at a time, from the most telling. This file imports only the standard
library, since its first job is to find out what else is there.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import gpu_figures
from gpu_packages import ROOT, environment

LIMIT_S = 555  # of 600, which leaves time to stop the last job and to report
STOP_S = 12
# Shares of the time, in the order of running. What one leaves unused goes to those after it.
UNTIMED_SHARE, TIMED_SHARES = (
    230,
    {"targets": 45, "stack": 130, "profile": 25, "kimi": 45, "sweep": 80, "libraries": 130},
)
PARTS = ("doctor", "races", "tests", *TIMED_SHARES)
USUAL_PARTS = PARTS[:-1]
JUDGED_PARTS = ("targets", "stack")  # which have the targets
TAIL_LINES = 25
CHECK_SHARES = 4  # doctor's checks compile about 150 kernels, and a worker's first start needs half of them
STACK_TESTS = ("grouped", "latent", "sharded", "partial_sums")
MOST_JOBS, JOB_BYTES = 16, 4 << 30  # side by side, and of the GPU's memory for each
PYTEST = ("-P", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
FIND_GPU = """import torch, triton
assert torch.cuda.is_available(), f'PyTorch {torch.__version__} sees 0 GPUs'
print(f'{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}')
print(torch.cuda.mem_get_info()[0])"""
PASSED, FAILED, UNFINISHED = "passed", "FAILED", "out of time"


@dataclass(frozen=True)
class Job:
    part: str
    name: str
    arguments: tuple  # for Python


@dataclass(frozen=True)
class Outcome:
    part: str
    name: str
    verdict: str
    seconds: float
    figures: list = field(default_factory=list)


def run_job(job, env, deadline_s):
    """Returns its outcome and its output."""
    if (started_s := time.monotonic()) >= deadline_s:
        return Outcome(job.part, job.name, UNFINISHED, 0), "It was not started."
    with tempfile.TemporaryFile("w+", errors="replace") as log, tempfile.NamedTemporaryFile("r") as figures:
        command, env = [sys.executable, "-u", *map(str, job.arguments)], env | {gpu_figures.VARIABLE: figures.name}
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)
        try:
            verdict = FAILED if process.wait(deadline_s - started_s) else PASSED
        except subprocess.TimeoutExpired:
            verdict = UNFINISHED
        finally:
            process.send_signal(signal.SIGINT)  # pytest then reports on what it has run, and stacks are stopped
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_S)
            process.kill()
            process.wait()
        log.seek(0)
        output, found = log.read(), [json.loads(line) for line in figures if line.endswith("\n")]
    if any(line.startswith("FAILED") for line in output.splitlines()):  # before its time ran out
        verdict = FAILED
    return Outcome(job.part, job.name, verdict, round(time.monotonic() - started_s, 1), found), output


class Report:
    """The folder of results, which is complete after every job. Its files are few, to be easy to bring back."""

    def __init__(self, folder, machine):
        self.folder, self.machine, self.outcomes, self._lock = folder, machine, [], threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").write_text("")

    def add(self, outcome, output):
        heading = f"=== {outcome.name}: {outcome.verdict} after {outcome.seconds:.0f} s"
        with self._lock:
            self.outcomes.append(outcome)
            print(heading, *output.splitlines()[-TAIL_LINES:] * (outcome.verdict != PASSED), sep="\n", flush=True)
            with (self.folder / "log.txt").open("a") as log:
                print(heading, output, sep="\n", file=log)
            verdicts = {"machine": self.machine, "correctness": self.correctness, "speed": self.speed}
            (self.folder / "figures.json").write_text(json.dumps(verdicts | {"jobs": list(map(asdict, self.outcomes))}))
            (self.folder / "summary.txt").write_text(self.summary())

    @property
    def figures(self):
        return [figure for outcome in self.outcomes for figure in outcome.figures]

    @property
    def correctness(self):
        """A timed part fails only if it finds a fault, but need not finish."""
        checks = [each.verdict for each in self.outcomes if each.part not in TIMED_SHARES]
        if any(each.verdict == FAILED for each in self.outcomes):
            return FAILED
        return UNFINISHED if UNFINISHED in checks else PASSED if checks else "not checked"

    @property
    def speed(self):
        met = [each["value"] >= each["target"] for each in self.figures if each["target"]]
        judged = [each.verdict for each in self.outcomes if each.name in JUDGED_PARTS]
        if "H100" not in self.machine or not judged:
            return "not judged"
        return "MISSED" if not all(met) else "met" if set(judged) == {PASSED} else "not measured"

    @property
    def status(self):
        return 1 if self.correctness in (FAILED, UNFINISHED) else 0 if self.speed in ("met", "not judged") else 3

    def summary(self):
        lines = [f"=== summary, on {self.machine}"]
        for part in PARTS:
            if jobs := [each for each in self.outcomes if each.part == part]:
                faults = "".join(f"; {each.name} {each.verdict}" for each in jobs if each.verdict != PASSED)
                lines.append(f"{part:<10}{sum(each.verdict == PASSED for each in jobs)} of {len(jobs)} passed{faults}")
        for each in (figure for figure in self.figures if figure["headline"]):
            note = ""
            if target := each["target"]:
                verdict = ": met" if each["value"] >= target else ": MISSED"
                note = f"  [{target:,} on an H100{verdict * ('H100' in self.machine)}]"
            lines.append(gpu_figures.describe(each) + note)
        return "\n".join([*lines, f"Correctness: {self.correctness}. Speed: {self.speed}.\n"])


def test_jobs():
    """Lists the tests that use a GPU if there is one. Those of the whole stack take longest, and come first."""
    for name in STACK_TESTS:
        yield Job("tests", f"generation {name}", (*PYTEST, "tests/device/test_generation.py", "-k", name))
    for path in sorted(ROOT.glob("tests/kernels/test_*.py")):
        if "_back_end" in path.read_text():
            yield Job("tests", f"kernels {path.stem[5:]}", (*PYTEST, path, "-k", "triton"))
    for path in sorted(ROOT.glob("tests/cuda/test_*.py")):
        if "DEVICE" in path.read_text():  # the others only compile, or use meta tensors
            # That one compiles for minutes, and `races` holds every tiling to the same bits.
            yield Job("tests", f"cuda {path.stem[5:]}", (*PYTEST, path, "-k", "not every_tiling_gives"))
    yield Job("tests", "flash-attn", (*PYTEST, "tests/device/test_flash.py"))


def plan_jobs(parts, env, model, out, tiny):
    """Returns the jobs that run side by side, from the most urgent, and then the timed ones."""

    def script(part, name, file, *arguments):
        return Job(part, name, (f"benchmarks/gpu_{file}.py", *arguments, *["--tiny"] * tiny))

    def races(group):
        listing = [sys.executable, *script("", "", "cases", group).arguments]
        names = subprocess.check_output(listing, cwd=ROOT, env=env, text=True).splitlines()
        return [script("races", f"races {name}", "kernels", "races", name) for name in names]

    doctor = ("-Pm", "splitfire", "doctor", "--kernels=triton", f"--device={'cpu' if tiny else 'cuda'}")
    tests = list(test_jobs())
    if tiny:  # all of them would take the interpreter an hour
        paths = dict.fromkeys(job.arguments[len(PYTEST)] for job in tests)
        tests = [Job("tests", "collecting the tests", (*PYTEST, "--collect-only", *paths)), tests[-1]]
    checks = [script("doctor", f"checks {n}", "kernels", "checks", n, CHECK_SHARES) for n in range(CHECK_SHARES)]
    needed_by = [
        ({"doctor", "stack", "libraries"}, lambda: checks),
        ({"stack", "libraries"}, lambda: [script("stack", "first start", "stack", "prepare", model)]),
        ({"races", "targets", "sweep"}, lambda: races("targets")),
        ({"tests"}, lambda: tests[: len(STACK_TESTS)]),
        ({"profile"}, lambda: [script("profile", "compiling for profile", "steps", "compile", "profile")]),
        ({"kimi"}, lambda: [script("kimi", "compiling for kimi", "steps", "compile", "kimi")]),
        ({"races", "sweep"}, lambda: races("others")),
        ({"doctor"}, lambda: [Job("doctor", "doctor", doctor)]),  # which then finds its kernels compiled
        ({"tests"}, lambda: tests[len(STACK_TESTS) :]),  # last, since no timed part needs what they compile
    ]
    timed = [
        script("targets", "targets", "kernels", "targets"),
        script("stack", "stack", "stack", "measure", model),
        script("profile", "profile", "steps", "profile", out / "decode-step.json.gz"),
        script("kimi", "kimi", "steps", "kimi"),
        script("sweep", "sweep", "kernels", "sweep"),
        script("libraries", "libraries", "stack", "measure", model, "--no-batch-invariant"),
    ]
    untimed = [job for users, jobs in needed_by if users & parts for job in jobs()]
    return untimed, [job for job in timed if job.part in parts]


def run_jobs(untimed, timed, env, report, ends_s, at_once):
    shares = [UNTIMED_SHARE * bool(untimed), *(TIMED_SHARES[job.part] for job in timed)]

    def next_deadline_s():
        now_s = time.monotonic()
        return now_s + (ends_s - now_s) * shares[0] / (shares.pop(0) + sum(shares))

    deadline_s = next_deadline_s()
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(lambda job: report.add(*run_job(job, env, deadline_s)), untimed))
    for job in timed:
        report.add(*run_job(job, env, next_deadline_s()))


def find_gpu():
    """Returns its description, and how many jobs it and the CPU have room for."""
    found = subprocess.run([sys.executable, "-c", FIND_GPU], capture_output=True, text=True)
    if found.returncode:
        cause = (found.stderr.strip().splitlines() or ["Python crashed"])[-1]
        sys.exit(f"error: gpu-check needs a GPU ({cause}). `make gpu-check ARGS=--tiny` rehearses it without one")
    *_, name, free_bytes = found.stdout.splitlines()
    return name, max(1, min(len(os.sched_getaffinity(0)), MOST_JOBS, int(free_bytes) // JOB_BYTES))


def main():
    parser = argparse.ArgumentParser(description="Tests and measures Splitfire on this machine's GPU.")
    parser.add_argument("--tiny", action="store_true", help="rehearse in Triton's interpreter, without a GPU")
    parser.add_argument("--only", nargs="+", action="extend", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER", help="for the results")
    parser.add_argument(
        "--time-limit", type=int, metavar="SECONDS", help=f"default: {LIMIT_S}, or ten times that if tiny"
    )
    options, started_s = parser.parse_args(), time.monotonic()
    if options.time_limit is not None and options.time_limit <= 0:
        parser.error(f"--time-limit must be at least 1 second, not {options.time_limit}")
    tiny, out = options.tiny, options.out.absolute()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would our jobs
    machine, at_once = ("Triton's interpreter", 1) if tiny else find_gpu()
    try:
        report = Report(out, machine)
    except OSError as error:
        sys.exit(f"error: cannot write to {out}: {error.strerror}")
    with tempfile.TemporaryDirectory(prefix="splitfire-gpu-check-") as folder:
        env = environment(Path(folder, "packages")) | {"HF_HUB_OFFLINE": "1", "SPLITFIRE_CACHE_DIR": f"{folder}/cache"}
        env |= {"TRITON_INTERPRET": str(int(tiny)), "SPLITFIRE_TEST_FULL": "1", "OMP_NUM_THREADS": "1"}
        untimed, timed = plan_jobs(
            set(options.only or (PARTS if tiny else USUAL_PARTS)), env, Path(folder, "model"), out, tiny
        )
        ends_s = started_s + (options.time_limit or LIMIT_S * (10 if tiny else 1))
        run_jobs(untimed, timed, env, report, ends_s, at_once)
    print(f"\n{report.summary()}The logs and all figures are in {os.path.relpath(out)}.")
    sys.exit(report.status)


if __name__ == "__main__":
    main()
