"""The stand-in's checks can fail, and its figures are right."""

import threading

import numpy as np
import pytest

from qgen.errors import SimulationError

cupy = pytest.importorskip("cupy")

SOURCE = """
extern "C" __global__ void add(int* x, int step) { x[threadIdx.x] += step; }
extern "C" __global__ void stage(int* x) { extern __shared__ int room[]; room[0] = 1; x[0] = room[0]; }
"""


def kernel(name="add"):
    return cupy.RawModule(code=SOURCE).get_function(name)


def add(array, step=1, threads=None):
    kernel()((1,), (threads or array.size,), (array, np.int32(step)))


def zeros(size=4):
    return cupy.zeros(size, "i4")


def test_there_is_no_driver_outside_a_block(standin_gpu):
    with standin_gpu():
        kept = zeros()
    for call in (cupy.cuda.runtime.getDevice, cupy.cuda.runtime.getDeviceCount, zeros, kept.get):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InsufficientDriver"):
            call()
    assert cupy.cuda.runtime.driverGetVersion() == 0


def test_calls_are_counted_and_launches_recorded(standin):
    x = cupy.asarray(np.arange(4, dtype="i4"))
    assert standin.take() == {"mallocs": 1, "uploads": 1}
    with cupy.cuda.Stream() as stream:
        add(x, 7)
    zeros().data.copy_from_device_async(x.data, 16)
    assert x.get().tolist() == [7, 8, 9, 10]
    assert standin.take() == {"launches": 1, "mallocs": 1, "memsets": 1, "copies": 1, "downloads": 1, "syncs": 1}
    parameters = x.data.ptr.to_bytes(8, "little") + (7).to_bytes(4, "little")
    assert standin.launches == [("add", 0, stream.ptr, (1, 1, 1), (4, 1, 1), 0, parameters)]


def test_dropped_launches_are_only_counted(standin_gpu):
    with standin_gpu(simulates=False) as gpu:
        add(x := zeros())
        assert gpu.take()["launches"] == 1 and not gpu.launches and not x.get().any()


def test_memory_is_junk_and_is_accounted_for(standin_gpu):
    with standin_gpu(pool=False) as gpu:
        large, small = cupy.empty(2**30, "u1"), cupy.empty(100, "u1")
        assert (small.get() == 255).all() and (large[-100:].get() == 255).all()
        del large
        assert (gpu.held, gpu.peak) == (100, 2**30 + 100)


@pytest.mark.parametrize("waits", [False, True])
def test_an_overrun_fails_the_block_even_if_its_error_is_swallowed(standin_gpu, waits):
    with pytest.raises(SimulationError, match="out of bounds"), standin_gpu(pool=False):
        add(x := zeros(), threads=5)
        if waits:
            with pytest.raises(SimulationError):
                x.get()


def test_each_gpu_has_its_own_memory_kernels_and_streams(standin_gpu):
    with pytest.raises(SimulationError, match="out of bounds"), standin_gpu(devices=2) as gpu:
        x, first, stream = zeros(), kernel().kernel, cupy.cuda.Stream()
        assert gpu.selected == set()
        cupy.cuda.runtime.setDevice(1)
        assert gpu.selected == {1} and zeros().device.id == 1
        arguments = (1,), (4,), (np.uint64(x.data.ptr), np.int32(1))
        with pytest.raises(RuntimeError, match="not of GPU 1"):
            first(*arguments)
        with pytest.raises(RuntimeError, match="not of GPU 1"):
            kernel()(*arguments, stream=stream)
        seen = []
        thread = threading.Thread(target=lambda: seen.append(cupy.cuda.runtime.getDevice()))
        thread.start()
        thread.join()
        assert seen == [0]
        kernel()(*arguments)


def test_the_architecture_sets_the_limits(standin_gpu):
    for arch, sms in (("sm_75", 40), ("sm_90", 132)):
        with standin_gpu(arch):
            device, stage = cupy.cuda.Device(), kernel("stage")
            assert (f"sm_{device.compute_capability}", device.attributes["MultiProcessorCount"]) == (arch, sms)
            with pytest.raises(RuntimeError, match="not allowed"):
                stage((1,), (1,), (zeros(),), shared_mem=60_000)
            stage.max_dynamic_shared_size_bytes = 60_000
            stage((1,), (1,), (x := zeros(),), shared_mem=60_000)
            assert x.get()[0] == 1
            with pytest.raises(RuntimeError, match=arch):
                stage.max_dynamic_shared_size_bytes = device.attributes["MaxSharedMemoryPerBlockOptin"] + 1


def test_a_capture_takes_only_its_own_stream(standin):
    x, y, stream = zeros(), zeros(), cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    add(y)
    with stream:
        add(x)
    graph = stream.end_capture()
    assert (x.get()[0], y.get()[0]) == (0, 1)
    graph.launch()
    graph.launch(stream)
    assert (x.get()[0], y.get()[0], standin.take()["replays"]) == (2, 1, 2)


@pytest.mark.parametrize("fault", ["stream", "device", "pageable", "legacy"])
def test_what_a_capture_forbids_ends_it(standin, fault):
    x, host, stream = zeros(), np.zeros(4, "i4"), cupy.cuda.Stream()
    faults = {
        "stream": stream.synchronize,
        "device": cupy.cuda.Device().synchronize,
        "pageable": lambda: cupy.cuda.runtime.memcpyAsync(x.data.ptr, host.ctypes.data, 16, 1, stream.ptr),
        "legacy": lambda: add(x),
    }
    stream.begin_capture()
    with pytest.raises(RuntimeError, match="aptur"):
        faults[fault]()
    with pytest.raises(RuntimeError, match="Invalidated"):
        stream.end_capture()


def test_a_graph_holds_no_allocation(standin_gpu):
    with pytest.raises(SimulationError, match="out of bounds"), standin_gpu(pool=False):
        x, stream = zeros(), cupy.cuda.Stream(non_blocking=True)
        with stream:
            stream.begin_capture()
            add(x)
            graph = stream.end_capture()
        del x
        graph.launch()


def test_cupys_own_kernels_run(standin):
    host = np.arange(24, dtype="f4").reshape(4, 6)
    x = cupy.asarray(host)
    np.testing.assert_array_equal(x.T[cupy.asarray([5, 1])].astype("f2").get(), host.T[[5, 1]])
    assert int((x > 20).sum()) == 3
