"""The devices and streams of `torch.cuda`, for tests/standin/torch_tensors.py."""

import contextlib
import itertools
import threading

import torch
from cupy_backends.cuda.api import runtime

_handles = itertools.count(0x7000_0000, 16)


class _Current(threading.local):
    def __init__(self):
        self.handles = [0] * 8


_current = _Current()


def current_handle(device):
    return _current.handles[device]


def _number(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return runtime.getDevice() if index is None else index


class ExternalStream:
    def __init__(self, stream_ptr, device=None):
        self.cuda_stream, self.device_index = stream_ptr, _number(device)

    def __eq__(self, other):
        return (self.cuda_stream, self.device_index) == (other.cuda_stream, other.device_index)

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def synchronize(self):
        runtime.streamSynchronize(self.cuda_stream)

    def wait_event(self, event):
        runtime.streamWaitEvent(self.cuda_stream, event.cuda_event)

    def wait_stream(self, other):
        (event := Event()).record(other)
        self.wait_event(event)


class Event:
    def __init__(self):
        self.cuda_event = runtime.eventCreateWithFlags(0)

    def record(self, stream=None):
        runtime.eventRecord(self.cuda_event, (stream or _current_stream()).cuda_stream)


def _current_stream(device=None):
    return ExternalStream(current_handle(_number(device)), device)


@contextlib.contextmanager
def _on_stream(stream):
    handles, device = _current.handles, stream.device_index
    former, handles[device] = handles[device], stream.cuda_stream
    try:
        yield
    finally:
        handles[device] = former


def _exchange_device(number):
    former = runtime.getDevice()
    if number not in (-1, former):
        runtime.setDevice(number)
    return former


def replacements(gpu):
    """By module, what a build for CUDA has."""

    def is_capturing():
        return runtime.streamIsCapturing(current_handle(runtime.getDevice()))

    return {
        torch._C: {"_cuda_getCurrentRawStream": current_handle, "_cuda_getDevice": runtime.getDevice},
        torch.cuda: {
            "_lazy_init": lambda: None,
            "_exchange_device": _exchange_device,
            "_maybe_exchange_device": _exchange_device,
            "is_available": lambda: True,
            "device_count": lambda: gpu.devices,
            "current_device": runtime.getDevice,
            "set_device": lambda device: runtime.setDevice(_number(device)),
            "synchronize": lambda device=None: runtime.deviceSynchronize(),
            "is_current_stream_capturing": is_capturing,
            "current_stream": _current_stream,
            "default_stream": lambda device=None: ExternalStream(0, device),
            "stream": _on_stream,
            "Stream": lambda device=None: ExternalStream(next(_handles), device),
            "ExternalStream": ExternalStream,
            "Event": Event,
        },
    }
