import contextlib
import importlib.util
import os

import pytest

from tests import standin as stand_in
from tests.emulated import EMULATORS, emulate
from tests.support import has_gpu

with contextlib.suppress(ModuleNotFoundError):  # scripts/gpu_check.py runs the other tests without it
    from hypothesis import HealthCheck, Phase, settings

    # Most examples compile a kernel, so each test says how few it needs; scripts/fuzz.py draws many.
    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
    settings.register_profile("unshrunk", settings.default, phases=[Phase.explicit, Phase.generate])


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="rehearse the tests marked gpu on the stand-in for CUDA")
    parser.addoption("--wgmma", action="store_true", help="run the GPU tests of the wgmma kernels, which could hang")
    parser.addoption("--no-pool", action="store_true", help="give each CuPy array an allocation of its own")
    parser.addoption("--fail-if-all-skip", action="store_true", help="fail unless some test has passed")
    parser.addoption("--emulate", choices=list(EMULATORS), help="run the cpu back end in an emulator")


def pytest_configure(config):
    # Keeps the user's kernels and tunings out of the tests, and the tests' kernels for the next run.
    os.environ.setdefault("QGEN_CACHE_DIR", str(stand_in.CACHE_DIR))
    if importlib.util.find_spec("cupy") and (config.getoption("--standin") or not has_gpu()):
        stand_in.install()
    if arch := config.getoption("--emulate"):
        emulate(arch)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not config.getoption("--standin") and not has_gpu():
            item.add_marker(pytest.mark.skip("needs an NVIDIA GPU"))
        is_wgmma = item.get_closest_marker("wgmma") or "sm_90a" in item.name
        if is_wgmma and item.get_closest_marker("gpu") and not config.getoption("--wgmma"):
            item.add_marker(pytest.mark.skip("could hang a GPU, so it needs --wgmma"))
        # An emulator moves a call's arrays, and cannot follow the addresses in a cache's tables.
        is_native = item.get_closest_marker("native") or item.path.parent.name == "kvcache"
        if is_native and config.getoption("--emulate"):
            item.add_marker(pytest.mark.skip("cannot run in an emulator"))


def pytest_sessionfinish(session):
    config = session.config
    if config.getoption("--fail-if-all-skip") and not hasattr(config, "workerinput"):  # xdist's workers see a part
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if session.exitstatus == pytest.ExitCode.OK and not reporter.stats.get("passed"):
            reporter.write_line("\nEvery test was skipped.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _gpu_of_marked_tests(request):
    if not request.node.get_closest_marker("gpu"):
        return
    if request.config.getoption("--standin"):
        request.getfixturevalue("standin")
    elif request.config.getoption("--no-pool"):
        pytest.importorskip("cupy").cuda.set_allocator(None)


@pytest.fixture
def standin_gpu():
    """`tests.standin.gpu`, for a test that chooses the architecture, the number of GPUs or the like."""
    pytest.importorskip("cupy")
    if not stand_in.is_installed():
        pytest.skip("a process cannot have both a real GPU and the stand-in; run it with --standin")
    return stand_in.gpu


@pytest.fixture
def standin(standin_gpu, request):
    """CuPy sees one simulated GPU, whose few SMs keep launches small. Yields the record of what it was asked to do."""
    with standin_gpu(sms=4, pool=not request.config.getoption("--no-pool")) as gpu:
        yield gpu


@pytest.fixture(params=["standin", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    if request.param == "standin":
        request.getfixturevalue("standin")


@pytest.fixture
def standin_torch(standin):
    """PyTorch, with CUDA tensors and streams on the GPU of `standin`."""
    torch = pytest.importorskip("torch")
    from tests.standin.torch_tensors import cuda_tensors

    with cuda_tensors(standin):
        yield torch


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a tiny language model."""
    from tests import tiny_models

    tiny_models.save(folder := tmp_path_factory.mktemp("model"))
    return str(folder)
