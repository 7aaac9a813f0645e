"""CUDA, faked on the CPU with streams that put their copies off for as long as they may.

A copy from page-locked memory reads its source only when something waits for it, so a buffer that
is refilled too soon shows as wrong values. Using a tensor on a stream that has not waited for it,
or unlocking memory that a copy has yet to read, is noted in `faults`.
"""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_NO_VALUES = {
    "__get__",
    "untyped_storage",
    "dim",
    "size",
    "stride",
    "numel",
    "data_ptr",
    "is_inference",
    "contiguous",
}


class Stream:
    def __init__(self, device):
        self.device, self.work, self.done, self.waited = device, [], 0, {}

    def run(self, until):
        for place in range(self.done, until):
            self.work[place], (_, copy) = None, self.work[place]
            copy()
        self.done = max(self.done, until)

    def record_event(self):
        at = len(self.work)
        waits = {"query": lambda: self.done >= at, "synchronize": lambda: self.run(at)}
        return SimpleNamespace(stream=self, at=at, **waits)

    def wait_event(self, event):
        self.waited[event.stream] = max(event.at, self.waited.get(event.stream, 0))


class FakeCuda(TorchFunctionMode):
    """Two GPUs. `touched` holds those on which a real run would have started a context."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.current, self.touched, self.faults = 0, set(), []
        self.streams = [Stream(0), Stream(1)]  # The current ones.
        self.all_streams = list(self.streams)
        self.homes, self.locked, self.staged = {}, {}, {}
        runtime = SimpleNamespace(cudaHostRegister=self.lock, cudaHostUnregister=self.unlock)
        functions = {
            "is_available": lambda: True,
            "is_initialized": lambda: bool(self.touched),
            "device_count": lambda: 2,
            "current_device": lambda: self.current,
            "current_stream": lambda device=None: self.streams[self.index(device)],
            "memory_allocated": self.allocated,
            "cudart": lambda: runtime,
            "set_device": self.set_device,
            "device": self.on_device,
            "Stream": self.new_stream,
            "stream": self.on_stream,
        }
        for name, function in functions.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: self.home(t).users.add(s))

    def index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current if index is None else index

    def set_device(self, device):
        self.current = self.index(device)
        self.touched.add(self.current)

    def allocated(self, device=None):
        """Nothing is ever freed, so this is also an upper bound of the peak."""
        return sum(h.size for h in self.homes.values() if h.stream.device == self.index(device))

    def new_stream(self, device=None):
        self.all_streams.append(Stream(self.index(device)))
        return self.all_streams[-1]

    @contextmanager
    def on_device(self, device):
        before, self.current = self.current, self.index(device)
        yield
        self.current = before

    @contextmanager
    def on_stream(self, stream):
        before, self.streams[stream.device] = self.streams[stream.device], stream
        with self.on_device(stream.device):
            yield
        self.streams[stream.device] = before
        self.touched.add(self.current)  # Torch puts the current device's stream back.

    def lock(self, start, size, flags):
        self.touched.add(self.current)
        self.locked[start] = size
        return 0

    def unlock(self, start):
        self.touched.add(self.current)
        size = self.locked.pop(start)
        pending = (work for stream in self.all_streams for work in stream.work[stream.done :])
        if any(0 <= source - start < size for source, _ in pending):
            self.faults.append("Memory was unlocked under a copy.")

    def home(self, value):
        if not isinstance(value, torch.Tensor):
            return None
        return self.homes.get(self.key(value))

    def key(self, tensor):
        is_dense = tensor.layout == torch.strided
        return tensor.untyped_storage().data_ptr() if is_dense else id(tensor)

    def settle(self, tensor, device):
        stream = self.streams[device]
        self.touched.add(device)
        if self.key(tensor) not in self.homes:
            size = tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else 0
            home = SimpleNamespace(stream=stream, at=len(stream.work), users={stream}, size=size)
            self.homes[self.key(tensor)], home.kept = home, tensor
        return tensor

    def copy(self, source, device, non_blocking):
        if source.layout != torch.strided:
            return self.settle(source.clone(), device)
        start = source.data_ptr()
        is_locked = any(0 <= start - first < size for first, size in self.locked.items())
        if not (non_blocking and (is_locked or start in self.staged)):
            return self.settle(source.clone(), device)
        # As on a GPU, the copy knows an address, and keeps nothing alive.
        target = torch.full_like(source, 77)
        arguments = target.data_ptr(), start, source.nbytes
        self.streams[device].work.append((start, lambda: ctypes.memmove(*arguments)))
        return self.settle(target, device)

    def use(self, home):
        stream = self.streams[home.stream.device]
        if stream is not home.stream and stream.waited.get(home.stream, -1) < home.at:
            self.faults.append("A tensor was used on a stream that had not waited for it.")
        if stream not in home.users:
            self.faults.append("A tensor was used on a stream that it was not recorded on.")
        home.stream.run(home.at)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        home = self.home(args[0]) if args else None
        if home and name == "__get__":
            device = torch.device("cuda", home.stream.device)
            known = {"device": device, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in known:
                return known[attribute]
        if name in _NO_VALUES or function is torch.device:
            return function(*args, **kwargs)
        if name == "pin_memory":
            self.touched.add(self.current)
            pinned = args[0].clone()
            return self.staged.setdefault(pinned.data_ptr(), pinned)
        target = args[1] if name == "to" and len(args) > 1 else kwargs.get("device")
        if "cuda" in str(target) and name == "to":
            return self.copy(args[0], self.index(target), kwargs.get("non_blocking"))
        if "cuda" in str(target):
            return self.settle(function(*args, **kwargs | {"device": "cpu"}), self.index(target))
        homes = list(filter(None, map(self.home, tree_leaves((args, kwargs)))))
        for each in homes:
            self.use(each)
        result = function(*args, **kwargs)
        if name == "cpu":
            return result.clone()
        for each in tree_leaves(result) if homes else ():
            if isinstance(each, torch.Tensor):
                self.settle(each, homes[0].stream.device)
        return result
