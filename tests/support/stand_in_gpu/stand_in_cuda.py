"""Replaces CUDA under PyTorch and Triton, so that the code which only a GPU reaches can run on a CPU.

It keeps the rules that the CPU lacks: the host and the device cannot read each other's tensors, a launch has only known
options, a capture runs nothing and may not wait, and a replay repeats the launches with the arguments that they had.
It has no concurrency, and knows nothing of compiled code.
"""

import os
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from sitecustomize import COUNT, GPU
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # only for this import, since a worker on a GPU refuses it
    import triton
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

FACTORIES = ("arange", "as_tensor", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")
OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"}
WAITING = {"item", "tolist", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
CROSSING = {"copy_", "__getitem__", "__setitem__"}  # which may also be given a tensor of the host

thread, interpreting = threading.local(), threading.Lock()
host_to, host_generator = Tensor.to, torch.Generator


def current_device():
    return getattr(thread, "device", 0)


def is_capturing():
    return getattr(thread, "graph", None) is not None


def wait(*_):
    if is_capturing():
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def enqueue(work):
    thread.graph.work.append(work) if is_capturing() else work()


def is_gpu(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def retyped(values, kind):
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(Tensor, lambda each: each.as_subclass(kind), values)


def device_only(values, user):
    if any(type(each) is Tensor for each in tree_leaves(values)):
        raise RuntimeError(f"{user} was given a tensor of the host")
    return retyped(values, Tensor)


class GpuTensor(Tensor):
    is_cuda, is_cpu, device = True, False, property(lambda _: torch.device("cuda", current_device()))

    def numpy(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    __array__ = numpy

    def cpu(self):
        return self.to("cpu")

    @classmethod
    def __torch_function__(cls, function, _, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in WAITING:
            wait()
        if name not in CROSSING:
            device_only([each for each in tree_leaves((args, kwargs)) if type(each) is Tensor and each.dim()], name)
        device = kwargs.pop("device", None) or "cuda"
        stays = is_gpu(device) and not (name == "__getitem__" and type(args[0]) is Tensor)
        plain, options = retyped((args, kwargs), Tensor)
        work = partial(STAND_INS.get(name, function), *plain, **options)
        if "out" in kwargs or name == "__setitem__" or name.endswith("_") != name.endswith("__") or name in UPDATES:
            if is_capturing() and any(type(each) is Tensor for each in tree_leaves(args)):
                raise RuntimeError(f"a graph would replay {name} from the host's memory")
            enqueue(work)
            return kwargs.get("out", args[0])
        result = work()
        if is_capturing() and isinstance(result, Tensor) and not result._is_view():
            enqueue(lambda: result.copy_(work()))
        return retyped(result, cls) if stays else result


def multiply(left, right, out_dtype=None, out=None):
    assert left.dtype == right.dtype and (out is None or out.dtype == (out_dtype or left.dtype))
    result = (left.float() @ right.float()).to(out_dtype or left.dtype)
    return result if out is None else out.copy_(result)


def zero(tensor):
    """Skips the timer's flushes of the L2 cache, of which a CPU would make a hundred for each run."""
    return tensor if (tensor.dtype, tensor.shape) == (torch.uint8, (256 << 20,)) else tensor.zero_()


STAND_INS, UPDATES = {"mm": multiply, "zero_": zero}, {"__iadd__", "__imul__"}


def to(tensor, *args, **kwargs):
    named = [each for each in (*args, kwargs.pop("device", None)) if isinstance(each, str | torch.device)]
    if not named or (not is_gpu(named[0]) and type(tensor) is Tensor):
        return host_to(tensor, *args, **kwargs) if args or not named else host_to(tensor, named[0], **kwargs)
    crosses = is_gpu(named[0]) != tensor.is_cuda
    if crosses:
        wait()
    dtypes = [each for each in args if isinstance(each, torch.dtype)]
    result = host_to(retyped(tensor, Tensor), "cpu", *dtypes, **kwargs | {"copy": crosses or kwargs.get("copy", False)})
    return retyped(result, GpuTensor) if is_gpu(named[0]) else result


def make(factory, *args, device=None, pin_memory=False, **kwargs):
    if pin_memory:
        wait()
    return retyped(factory(*args, **kwargs), GpuTensor) if is_gpu(device) else factory(*args, device=device, **kwargs)


def empty_like(tensor, device=None, _factory=torch.empty_like, **kwargs):
    return make(_factory, retyped(tensor, Tensor), device=device or tensor.device, **kwargs)


def launch(kernel, *args, grid, warmup, _run=InterpretedFunction.run, **kwargs):
    if unknown := set(kwargs) - OPTIONS - set(kernel.arg_names):
        raise KeyError(f"Keyword arguments {unknown} were specified but unrecognised")
    assert max(grid[1:], default=0) < 1 << 16, grid
    args, kwargs = device_only((args, kwargs), kernel.__name__)

    def work():
        with interpreting, np.errstate(all="ignore"):
            _run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    enqueue(work)


class Event:
    query, synchronize = (lambda _: wait() is None), wait

    def __init__(self, enable_timing=False, blocking=False):
        self.timed = enable_timing

    def record(self, stream=None):
        self.time_s = time.perf_counter()

    def elapsed_time(self, end):
        assert self.timed and end.timed
        return 1000 * (end.time_s - self.time_s)


class Stream:
    synchronize = wait

    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event):
        event.record()
        return event


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        wait()
        for each in self.work:
            each()


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    wait()
    thread.graph = graph
    try:
        yield
    finally:
        thread.graph = None


class Nccl:
    """Runs the calls over gloo. As with NCCL, a collective that is not asynchronous gives no work to wait for."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        gloo = torch.distributed.ProcessGroupGloo
        settings = gloo._Options()
        settings._devices, settings._timeout = [gloo.create_device(hostname="127.0.0.1")], options._timeout
        self.gloo = gloo(store, rank, size, settings)
        self.rank, self.size = self.gloo.rank, self.gloo.size

    def eager_connect_single_device(self, device):
        assert device == torch.device("cuda", current_device())

    def __getattr__(self, name):
        def call(*args):
            start = partial(getattr(self.gloo, name), *device_only(args, name))
            return start() if name in ("send", "recv") else enqueue(lambda: start().wait())

        return call


def set_device(device):
    thread.device = device if isinstance(device, int) else torch.device(device).index
    assert thread.device < COUNT


STREAM = Stream()
vars(torch.cuda).update(
    CUDAGraph=Graph, Event=Event, Stream=Stream, graph=capture, graph_pool_handle=object, stream=nullcontext,
    current_device=current_device, current_stream=lambda _=None: STREAM, device_count=lambda: COUNT,
    set_device=set_device, synchronize=wait, empty_cache=wait, is_current_stream_capturing=is_capturing,
    get_device_capability=lambda _=None: GPU.capability,
    get_device_properties=lambda _: SimpleNamespace(
        name=GPU.name, major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 << 10
    ),
    mem_get_info=lambda _=None: (GPU.memory_bytes, GPU.memory_bytes),
    memory_allocated=lambda _=None: 0, memory_reserved=lambda _=None: 0,
    nccl=SimpleNamespace(version=lambda: (0, 0, 0)),
)  # fmt: skip
vars(torch).update({name: partial(make, getattr(torch, name)) for name in FACTORIES}, empty_like=empty_like)
torch.Generator = type("Generator", (host_generator,), {"__new__": lambda _, device="cpu": host_generator()})
torch.distributed.ProcessGroupNCCL, torch.distributed.is_nccl_available = Nccl, lambda: True
Tensor.to, InterpretedFunction.run = to, launch
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
vars(triton.knobs.runtime)["interpret"] = True  # the knob itself would also set the variable
