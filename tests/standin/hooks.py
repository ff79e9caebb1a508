"""Builds runtime.c, and puts its functions in place of CuPy's bindings to CUDA."""

import atexit
import ctypes
import gc
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

from qgen.runtime.cxx import find_compiler

KINDS = ("launches", "uploads", "downloads", "copies", "memsets", "syncs", "mallocs", "replays")
_BUILTINS = ("getDevice", "setDevice", "streamIsCapturing")
# What Python calls through C, because C counts it or knows the answer. All else goes straight to the handler.
_THROUGH_C = {
    ctypes.c_int: ("getDeviceCount",),
    ctypes.c_ssize_t: ("malloc", "eventCreateWithFlags"),
    ctypes.py_object: (
        "deviceSynchronize", "streamSynchronize", "eventSynchronize", "eventDestroy", "memcpy", "memcpyAsync", "memset",
        "memsetAsync", "graphLaunch", "launchKernel",
    ),
}  # fmt: skip


@cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("runtime.c"), f"{folder}/runtime.so"
        subprocess.run([*find_compiler().command, "-xc", "-O1", "-shared", "-fPIC", source, "-o", built], check=True)
        loaded = ctypes.PyDLL(built)
    loaded.builtin.restype = ctypes.py_object
    loaded.map_junk.argtypes, loaded.map_junk.restype = [ctypes.c_size_t], ctypes.c_ssize_t
    loaded.unmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
    return loaded


def variable(name, kind=ctypes.c_int):
    """One of runtime.c's globals."""
    return kind.in_dll(library(), name)


def handler():
    return variable("handler", ctypes.py_object).value


def set_handler(new):
    """The caller keeps `new` alive."""
    variable("handler", ctypes.py_object).value = new


def _call_handler(name, *arguments):
    return getattr(handler(), name)(*arguments)


def _call_c(function, *arguments):
    return function(*map(ctypes.c_ssize_t, arguments))


def _for_python(name, function):
    if name in _BUILTINS:
        return library().builtin(_BUILTINS.index(name))
    for result, names in _THROUGH_C.items():
        if name in names:
            function.restype = result
            return partial(_call_c, function)
    return partial(_call_handler, name)


def replace_bindings():
    """CuPy's Cython modules reach CUDA through capsules, which each reads once, as it is imported."""
    from cupy_backends.cuda.api import driver, runtime

    set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    set_pointer = set_pointer(("PyCapsule_SetPointer", ctypes.pythonapi))
    for module in (runtime, driver):
        for name, capsule in module.__pyx_capi__.items():
            if function := getattr(library(), f"hook_{name}", None):
                set_pointer(capsule, function)
                setattr(module, name, _for_python(name, function))
    # CuPy frees things while Python takes its modules apart, when the handler could no longer run.
    atexit.register(setattr, variable("handler", ctypes.c_void_p), "value", None)


def uncache_compute_capability(device_class):
    """CuPy keeps each GPU's capability for good, where Python cannot reach it, but tests change the architecture."""
    (members,) = gc.get_referents(device_class.__dict__)
    members["compute_capability"] = property(lambda device: str(handler().target.capability))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(device_class))
