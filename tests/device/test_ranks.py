"""What a rank on a device does beyond its kernels."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from splitfire.config import LOOPBACK
from splitfire.distributed.device_group import connect_devices, open_nccl
from splitfire.distributed.gloo import Rendezvous
from splitfire.engine.warm_up import warm_up_steps
from splitfire.kernels.checks.rig import batch_of
from splitfire.kernels.cuda import device as device_module
from splitfire.kernels.cuda import launcher as launcher_module
from splitfire.kernels.cuda.device import TorchDevice
from splitfire.kernels.cuda.program import Program
from splitfire.kernels.cuda.step import Step
from splitfire.planning.memory import StepLimits


def test_three_ranks_exchange_gather_and_send():
    first = Rendezvous.serve_on_loopback()

    def rank(number):
        rendezvous = Rendezvous.on_loopback(first.port)
        group = connect_devices(rendezvous, "stage", range(3), number, LOOPBACK, torch.device("cpu"))
        theirs, everyone = torch.empty(3, 2), torch.empty(3, 1, dtype=torch.bfloat16)
        group.all_to_all(10.0 * number + torch.arange(6).view(3, 2), theirs)
        everyone[number] = number + 0.5
        group.all_gather(everyone[number], everyone)  # in place
        group.all_reduce(total := torch.tensor([number, 0.25], dtype=torch.bfloat16))
        assert total.tolist() == [3, 0.75]
        strided = torch.full((2, 3), float(number + 1))[:, :2]
        if number == 0:
            group.send_array(strided)
            strided.zero_()  # as the next step would
        elif number == 1:
            group.receive_array(strided)
        group.all_gather(torch.zeros(1), torch.zeros(3, 1))  # so that none leaves early
        return theirs, everyone, strided

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(rank, range(3)))
    assert results[1][0].tolist() == [[2, 3], [12, 13], [22, 23]]
    assert results[0][1].tolist() == [[0.5], [1.5], [2.5]]
    assert results[1][2].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(("told", "used"), [({}, "=lo"), ({"NCCL_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_nccl_stays_on_loopback_unless_told_and_connects_at_once(told, used):
    rendezvous, gpu = Rendezvous.serve_on_loopback(), torch.device("cuda", 3)
    with (
        mock.patch.dict(os.environ, told, clear=True),
        mock.patch("torch.distributed.ProcessGroupNCCL", create=True) as nccl,
    ):
        backend = open_nccl(rendezvous, "pipeline", range(1, 4, 2), 3, LOOPBACK, gpu)
        assert os.environ["NCCL_SOCKET_IFNAME"] == used
    _, rank, size, options = nccl.call_args.args
    assert (rank, size, options.global_ranks_in_group) == (1, 2, [1, 3])
    backend.eager_connect_single_device.assert_called_once_with(gpu)


def test_compiling_counts_as_progress_but_not_for_ever(monkeypatch):
    device, inside, done = TorchDevice(None), threading.Event(), threading.Event()
    assert device.progress_with_compilation(5) == device.progress_with_compilation(5) == 5
    code = compile("inside.set(); done.wait()", "/site-packages/triton/compiler/compiler.py", "exec")
    with ThreadPoolExecutor(1) as threads:
        threads.submit(exec, code, {"inside": inside, "done": done})
        inside.wait()
        looks = [device.progress_with_compilation(5), device.progress_with_compilation(5)]
        monkeypatch.setattr(device_module, "COMPILE_LIMIT_S", 0)
        looks.append(device.progress_with_compilation(5))
        done.set()
    assert looks == [6, 7, 7]


@pytest.mark.parametrize(("rows", "patience_s"), [(1, 0), (4096, 102)])
def test_a_graph_counts_as_progress_for_as_long_as_its_rows_may_take(monkeypatch, rows, patience_s):
    clock, event = SimpleNamespace(now_s=1000), SimpleNamespace(query=lambda: False)
    launcher, row_set = launcher_module.Launcher(torch.device("meta")), batch_of([range(rows)]).tokens
    step = Step(launcher, 0)
    program = Program(step, lambda: step.bound(row_set))
    program.prepare(SimpleNamespace(capture=lambda launch: launch), lambda _: True)
    row_set.count[0] = rows
    monkeypatch.setattr(launcher_module, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    monkeypatch.setattr(step, "upload", lambda: setattr(launcher, "on_gpu", True))
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda each: each))
    program()
    looks = []
    for clock.now_s in range(1001, 1200):
        looks.append(launcher.progress())
    assert (program.replays, looks[-1]) == (1, patience_s)
    event.query = lambda: True
    assert launcher.progress() == patience_s + 1


@pytest.mark.parametrize("limits", [StepLimits(2048, 128, 8192), StepLimits(100, 3, 40), StepLimits(1, 1, 1)], ids=str)
def test_the_warm_up_reaches_the_limits_and_keeps_within_them(limits):
    plans = [plan for plan, _ in warm_up_steps(limits)]
    assert max(len(plan.token_ids) for plan in plans) == limits.tokens
    assert max(len(plan.lengths) for plan in plans) == limits.sequences
    assert max(max(plan.lengths) for plan in plans) <= limits.context_tokens
