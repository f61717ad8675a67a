"""The tuner's decisions, on a stand-in matmul whose candidates are right, slow, wrong or broken, with made-up times."""

import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler

from splitfire.config import WorkerConfig
from splitfire.errors import START_AGAIN, SplitfireError
from splitfire.kernels.batch import Rows
from splitfire.kernels.checks import quick
from splitfire.kernels.checks.cases import Check
from splitfire.kernels.cuda import cublas, matmul
from splitfire.kernels.cuda.tuning import cache as cache_module
from splitfire.kernels.cuda.tuning import tuner as tuner_module
from splitfire.kernels.cuda.tuning.cache import TuningCache, describe_platform
from splitfire.kernels.cuda.tuning.outcomes import report
from splitfire.kernels.cuda.tuning.tuner import Tuner, Tuning
from splitfire.kernels.shapes import MatrixShape
from support.cli import invoke
from support.gpu import DEVICE, TritonKernels, meta_matrix
from support.native import ThreadPeers, rows_of

ROWS, WIDTH = 32, 8
TIMES = {"small": 90, "default": 50, "slow": 70, "fast": 30}  # any other candidate is faster than these
here = threading.local()  # `.worker` is the one that this thread runs


def wrong_last_row(x, out, live, runs):
    out[:live] = 2 * x[:live]
    out[live - 1, 0, -1] += 1


def raising(error):
    def candidate(*_):
        raise error

    return candidate


def writing(values):
    return lambda x, out, live, runs: out[:live].copy_(values(x[:live], runs))


RIGHT, ROUNDED = writing(lambda x, _: 2 * x), writing(lambda x, _: (2 * x).bfloat16())
FAULTS = {
    "wrong": (wrong_last_row, "wrong results"),
    "rounded": (ROUNDED, "last bits differ"),
    "biased": (writing(lambda x, _: 2.1 * x), "wrong results"),
    "idle": (lambda *_: None, "error nan"),
    "overrunning": (lambda x, out, *_: out.copy_(2 * x), "error nan"),
    "racy": (writing(lambda x, runs: (2 if runs == 1 else 3) * x), "wrong results"),
    "uncompilable": (raising(RuntimeError("ptxas failed\n...\nout of registers")), "failed ... out of registers"),
}


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    def linear(step, x, stack, out, bias, activation, name=None):
        worker, count = here.worker, step.count(x.row_set)
        name = name or step.choose("matmul", worker.few if step.bound(x.row_set) <= 16 else worker.many)
        if not step.surveying:
            worker.ran.append(name)
            worker.behaviours.get(name, RIGHT)(x.data, out.data, int(count), worker.ran.count(name))

    monkeypatch.setattr(matmul, "linear", linear)
    monkeypatch.setattr(cublas, "linear", lambda *arguments: linear(*arguments, name="cublas"))


class Worker:
    """One start of one rank."""

    def __init__(self, folder, *many, few=("small",), times=None, limit_s=60, invariant=True, **behaviours):
        self.few, self.many, self.behaviours = few, many, behaviours
        self.times, self.timed, self.ran = TIMES | (times or {}), [], []
        tuning = Tuning(limit_s, folder, self.time)
        self.kernels = TritonKernels(DEVICE, graphs=False, batch_invariant=invariant, tuning=tuning)

    def time(self, run, key):
        self.timed.append(key[1:])
        run()
        return float(self.times.get(key[2], 10))

    def start(self, peers=None, has_collectives=True):
        here.worker, kernels = self, self.kernels
        self.x, matrix = rows_of(kernels, np.ones((ROWS, WIDTH))), meta_matrix(MatrixShape(WIDTH, WIDTH), "bfloat16")
        self.out = Rows(kernels.zeros(ROWS, WIDTH), self.x.row_set)
        if peers:
            kernels.join(peers, ROWS, WIDTH)

        def forward():
            kernels.linear(self.x, matrix, self.out)
            if peers and has_collectives:
                kernels.all_gather(self.out, (range(4), range(4, 8)))

        self.step = kernels.capture(forward)
        return self

    def winner(self, rows=ROWS):
        """Returns the candidate that a real step launches."""
        here.worker, self.x.row_set.count[0] = self, rows
        self.step()
        return self.ran[-1]


def together(workers, work):
    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(work, workers, ThreadPeers.stage(len(workers), False)))


def stage_winners(*workers, **options):
    return together(workers, lambda worker, peers: worker.start(peers, **options).winner())


def warnings(logs):
    return [" ".join(map(str, each.values())) for each in logs if each["log_level"] == "warning"]


def test_each_size_of_step_gets_its_fastest_candidate_and_a_second_start_times_nothing(tmp_path):
    with capture_logs() as logs:
        first = Worker(tmp_path, "default", "slow", "fast", few=("small", "slow")).start()
    assert [first.winner(rows) for rows in (1, 16, 17, 32)] == ["slow", "slow", "fast", "fast"]
    assert len(first.timed) == 5 and not warnings(logs)
    second = Worker(tmp_path, "default", "slow", "fast", few=("small", "slow"), times={"fast": 99}).start()
    assert (second.timed, second.winner()) == ([], "fast")


@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_candidate_is_dropped_with_a_warning_however_fast_it_is(tmp_path, name, is_default):
    (behaviour, reason), many = FAULTS[name], (name, "slow") if is_default else ("slow", name)
    for is_cached in (False, True):
        with capture_logs() as logs:
            worker = Worker(tmp_path, *many, **{name: behaviour}).start()
        [warning] = warnings(logs)
        assert name in warning and reason in warning
        assert worker.winner() == "slow" and (worker.out.data == 2).all()
        assert is_cached == (name not in worker.ran)


def test_the_truth_comes_from_the_next_tiling_if_the_smallest_does_not_compile(tmp_path):
    worker = Worker(tmp_path, "default", few=("broken", "small"), broken=FAULTS["uncompilable"][0]).start()
    assert (worker.winner(1), worker.winner()) == ("small", "default")


def test_other_bits_and_libraries_win_only_without_batch_invariance_but_wrong_results_never(tmp_path):
    candidates, behaviours = ("default", "rounded", "wrong"), {"rounded": ROUNDED, "wrong": wrong_last_row}

    def winner(invariant, **times):
        return (
            Worker(tmp_path / str(times), *candidates, invariant=invariant, times=times, **behaviours).start().winner()
        )

    assert winner(False, cublas=20, wrong=1) == "rounded"
    assert winner(False, cublas=5) == "cublas"
    assert winner(True, cublas=5) == "default"  # from the same cache, although the library matched every bit


def test_if_no_large_tile_keeps_the_bits_the_smallest_does_the_work(tmp_path):
    worker = Worker(tmp_path, "default", "fast", default=ROUNDED, fast=ROUNDED).start()
    assert worker.winner() == "small"


def test_with_no_same_bits_it_warns_and_with_no_right_result_it_refuses(tmp_path):
    def only_for_few(x, out, live, runs):
        (RIGHT if live <= 16 else wrong_last_row)(x, out, live, runs)

    with capture_logs() as logs:
        worker = Worker(tmp_path / "a", "default", "fast", default=ROUNDED, fast=ROUNDED, small=only_for_few).start()
    assert worker.winner() == "default" and "WILL DEPEND ON THE BATCH" in warnings(logs)[-1]
    with pytest.raises(SplitfireError, match=r"every kernel for matmul 8x8, bfloat16 fails .* at 32 rows \(wrong"):
        Worker(tmp_path / "b", "default", default=wrong_last_row, small=only_for_few).start()
    assert Worker(tmp_path / "b", "default").start().winner() == "default"  # once the cause has passed


SHORTAGES = [
    torch.OutOfMemoryError("no memory"),
    OSError("no space left"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


@pytest.mark.parametrize("error", SHORTAGES, ids=repr)
def test_a_lack_of_memory_or_disk_is_not_held_against_a_candidate(tmp_path, error):
    assert Worker(tmp_path, "default", "fast", fast=raising(error)).start().winner() == "default"
    assert Worker(tmp_path, "default", "fast").start().winner() == "fast"


@pytest.mark.parametrize(
    ("ending", "next_winner"),
    [("kill -KILL $$", "fast"), ("kill -TERM $$", "fast"), ("kill -SEGV $$", "default"), ("exit 255", "default")],
)
def test_a_compiler_that_is_stopped_from_outside_is_not_held_against_a_candidate(
    tmp_path, monkeypatch, ending, next_winner
):
    def assemble(*_):
        backend = compiler.CUDABackend(GPUTarget("cuda", 90, 32))
        backend.make_cubin("", {}, backend.parse_options({}), 90)

    (ptxas := tmp_path / "ptxas").write_text(f"#!/bin/sh\nulimit -c 0\n{ending}\n")
    ptxas.chmod(0o700)
    monkeypatch.setattr(compiler, "get_ptxas", lambda _: SimpleNamespace(path=str(ptxas)))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert Worker(tmp_path, "default", "fast", fast=assemble).start().winner() == "default"
    assert Worker(tmp_path, "default", "fast").start().winner() == next_winner


def test_a_candidate_that_takes_cuda_down_stops_only_the_first_start(tmp_path, monkeypatch):
    def fails():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Tuner, "_stream", lambda _: SimpleNamespace(synchronize=fails))
    behaviours = {"fast": lambda *_: fails()}
    with pytest.raises(SplitfireError, match=rf"fast for matmul .* illegal memory access .*: {START_AGAIN}$"):
        Worker(tmp_path, "default", "fast", **behaviours).start()
    assert Worker(tmp_path, "default", "fast", **behaviours).start().winner() == "default"
    (tmp_path / "file").touch()
    with pytest.raises(SplitfireError, match=r"could not record that$"):  # or `serve` would start it for ever
        Worker(tmp_path / "file/tuning", "default", "fast", **behaviours).start()


def test_so_does_the_tiling_that_gives_the_truth(tmp_path, monkeypatch):
    broken = []

    def use_cuda(*_):
        if broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def start():
        broken.clear()
        behaviours = {"bad": lambda *_: (broken.append(True), use_cuda()), "small": lambda *a: (use_cuda(), RIGHT(*a))}
        return Worker(tmp_path, "default", few=("bad", "small"), **behaviours).start()

    monkeypatch.setattr(Tuner, "_stream", lambda _, stream=SimpleNamespace(synchronize=use_cuda): stream)  # noqa: B008
    with pytest.raises(SplitfireError, match=rf"bad for matmul .* illegal memory access .*: {START_AGAIN}$"):
        start()
    worker = start()
    assert (worker.winner(1), worker.winner()) == ("small", "default") and "bad" not in worker.ran


def test_a_truth_that_every_other_tiling_contradicts_does_not_serve(tmp_path):
    with pytest.raises(SplitfireError, match="bfloat16 on this GPU, small disagrees with default and fast"):
        Worker(tmp_path, "default", "fast", small=FAULTS["biased"][0]).start()
    assert Worker(tmp_path, "default", "fast").start().winner() == "fast"


@pytest.mark.parametrize("name", ["wrong", "idle", "uncompilable"])
def test_defaults_that_fail_the_check_against_the_reference_neither_serve_nor_give_the_truth(
    tmp_path, monkeypatch, name
):
    def run(rig):
        twin.kernels = rig.kernels
        twin.start().winner(16)
        few = twin.out.data[:16].cpu().numpy().copy()
        twin.start().winner()
        return np.concatenate([few, twin.out.data.cpu().numpy()])

    def check(worker):
        monkeypatch.setattr(quick, "open_alone", lambda _: TritonKernels(DEVICE, graphs=False))
        quick.check_at_start(WorkerConfig(), worker.kernels)
        return worker

    np.savez(tmp_path / "answers", linear=np.full((16 + ROWS, 1, WIDTH), 2.0))
    monkeypatch.setattr(quick, "ANSWERS", tmp_path / "answers.npz")
    monkeypatch.setattr(quick, "QUICK", [Check("linear", run)])
    faults = dict.fromkeys(("bad", "worse"), FAULTS[name][0])
    for limit_s in (0, 60):
        twin, worker = (
            Worker(tmp_path, "worse", "slow", few=("bad", "small"), limit_s=limit_s, **faults) for _ in "ab"
        )
        with capture_logs() as logs:
            check(worker).start()
        [warning] = warnings(logs)
        assert "only without matmul bad and matmul worse" in warning
        assert (worker.winner(1), worker.winner()) == ("small", "slow") and not faults.keys() & worker.ran
    twin = Worker(tmp_path, "worse", few=("bad", "small"), **faults)
    with pytest.raises(SplitfireError, match="the kernel 'linear' of triton"):
        check(twin)


def test_a_start_keeps_to_its_time_limit_and_the_next_goes_on(tmp_path, monkeypatch):
    winners, trials = [], []
    for limit_s in (0, 15, 15, 15):
        worker = Worker(tmp_path, "default", "slow", "fast", limit_s=limit_s)
        monkeypatch.setattr(tuner_module, "time", SimpleNamespace(monotonic=lambda w=worker: 10 * len(w.timed)))
        winners.append(worker.start().start().winner())  # a worker captures twice, within one limit
        trials.append([name for _, name in worker.timed])
    assert trials == [[], ["small", "default"], ["slow", "fast"], []]
    assert winners == ["default", "default", "fast", "fast"]


def test_past_the_time_limit_no_candidate_serves_unchecked(tmp_path):
    worker = Worker(tmp_path, "rounded", "slow", "fast", limit_s=1e-9, rounded=ROUNDED).start()
    assert (worker.winner(), [name for _, name in worker.timed]) == ("slow", ["small", "rounded", "slow"])


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[: len(text) // 2],
    "not text": lambda text: bytes(range(256)),
    "other JSON": lambda text: b'{"outcomes": [3]}',
    "nested deeply": lambda text: b'{"a":' + b"[" * 100_000,
    "a verdict changed": lambda text: text.replace(b'"same_bits":false', b'"same_bits":true'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_tuned_again_and_replaced(tmp_path, damage):
    def start():
        return Worker(tmp_path, "default", "rounded", rounded=ROUNDED).start()

    path = start().kernels.tuner.cache.path
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with capture_logs() as logs:
        worker = start()
    assert (worker.winner(), len(worker.timed)) == ("default", 3)
    assert sum("damaged tuning cache" in each for each in warnings(logs)) == 1
    assert not start().timed


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with capture_logs() as logs:
        assert Worker(tmp_path / "file/tuning", "default", "fast").start().winner() == "fast"
    [warning] = warnings(logs)
    assert "cannot write the tuning cache" in warning


def test_another_gpu_library_or_source_has_a_cache_of_its_own(tmp_path, monkeypatch):
    def platform(name="H100", processors=132):
        gpu = SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=processors)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        cache_module._software.cache_clear()
        return describe_platform(torch.device("cuda", 0))

    (source := tmp_path / "cuda/jit/matmul.py").parent.mkdir(parents=True)
    source.write_text("one")
    monkeypatch.setattr(cache_module, "__file__", str(tmp_path / "cuda/tuning/cache.py"))
    platforms = [platform(), platform("H200"), platform(processors=60)]
    assert platform() == platforms[0]
    source.write_text("two")
    platforms.append(platform())
    for name in ("triton.__version__", "torch.__version__", "torch.version.cuda"):
        monkeypatch.setattr(name, "99")
        platforms.append(platform())
    cache_module._software.cache_clear()
    assert len({TuningCache(each, tmp_path).path for each in platforms}) == 7


def test_of_two_workers_that_start_at_once_one_tunes_and_both_take_its_winners(tmp_path, monkeypatch):
    workers = [Worker(tmp_path, "default", "slow", "fast", times=times) for times in ({}, {"slow": 1})]
    both_found_nothing, lock = threading.Barrier(2, timeout=60), TuningCache.lock
    monkeypatch.setattr(TuningCache, "lock", lambda *arguments: (both_found_nothing.wait(), lock(*arguments))[1])
    winners = together(workers, lambda worker, _: worker.start().winner())
    assert sorted(len(each.timed) for each in workers) == [0, 4]
    assert winners == ["fast" if workers[0].timed else "slow"] * 2


def test_a_worker_does_not_wait_for_ever_for_one_that_is_stuck(tmp_path):
    worker = Worker(tmp_path, "default", "fast", limit_s=0.1)
    with TuningCache(worker.kernels.tuner.cache.platform, tmp_path).lock(0), capture_logs() as logs:
        assert (worker.start().winner(), worker.timed) == ("default", [(16, "small"), (32, "default")])
    assert "not tuned yet" in warnings(logs)[0] and not worker.kernels.tuner.cache.read()


def test_ranks_that_disagree_take_what_is_best_for_the_slowest_and_right_on_all(tmp_path):
    many, folders = ("default", "a", "b", "both", "fastest"), (tmp_path / str(each) for each in itertools.count())
    shared = {"both": 20, "fastest": 1, "cublas": 40}
    for invariant in (True, False):
        first = Worker(next(folders), *many, times=shared | {"b": 60}, invariant=invariant)
        second = Worker(next(folders), *many, times=shared | {"a": 60}, invariant=invariant, fastest=wrong_last_row)
        assert stage_winners(first, second) == ["both", "both"]


def test_a_rank_with_no_cache_and_no_time_takes_its_peers_winners(tmp_path):
    workers = [Worker(tmp_path / str(limit_s), "default", limit_s=limit_s, invariant=False) for limit_s in (60, 0)]
    assert stage_winners(*workers) == ["cublas", "cublas"] and not workers[1].timed


@pytest.mark.parametrize("cause", ["another GPU", "no collective in the pass"])
def test_ranks_keep_the_same_bits_where_a_library_might_give_each_its_own(tmp_path, cause):
    workers = [Worker(tmp_path / name, "default", "rounded", rounded=ROUNDED, invariant=False) for name in "ab"]
    workers[1].kernels.tuner.cache.platform += " with fewer SMs" * (cause == "another GPU")
    assert stage_winners(*workers, has_collectives=cause == "another GPU") == ["default", "default"]


def test_the_report_has_the_winner_the_others_and_the_dropped(tmp_path):
    worker = Worker(tmp_path, "default", "fast", "rounded", rounded=ROUNDED).start()
    assert list(report(worker.kernels.tuner.outcomes, needs_same_bits=True)) == [
        "matmul 8x8, bfloat16",
        "     16 rows  small 90.0 us",
        "     32 rows  fast 30.0 us (then default 50.0 us)",
        "              rounded has other last bits, and needs --no-batch-invariant",
    ]


def test_doctor_shows_what_won_in_each_mode(tmp_path, monkeypatch):
    def doctor(*flags):
        device = f"--device={DEVICE.partition(':')[0]}"
        return invoke("doctor", device, "--kernels=triton", *flags, env={"SPLITFIRE_CACHE_DIR": str(tmp_path)}).stdout

    monkeypatch.setattr("splitfire.kernels.checks.cases.CHECKS", [])
    assert "Nothing yet" in doctor()
    Worker(tmp_path / "tuning", "default", "fast", invariant=False).start()
    assert "32 rows  fast 30.0 us" in doctor()
    assert "32 rows  cublas 10.0 us" in doctor("--no-batch-invariant")
