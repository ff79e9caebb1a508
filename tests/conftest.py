import contextlib
import os

import pytest

from tests.emulated import EMULATORS, emulate
from tests.support import has_gpu

with contextlib.suppress(ModuleNotFoundError):  # scripts/gpu_check.py runs the other tests without it
    from hypothesis import HealthCheck, settings

    # Most examples compile a kernel, so each test says how few it needs; scripts/fuzz.py draws many.
    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fake-gpu", action="store_true", help="rehearse the tests marked gpu on the simulator")
    parser.addoption("--emulate", choices=list(EMULATORS), help="run the cpu back end in an emulator")


def pytest_configure(config):
    # Keeps the user's kernels and tunings out of the tests, and the tests' kernels for the next run.
    os.environ.setdefault("QGEN_CACHE_DIR", str(config.rootpath / ".kernel_cache"))
    if arch := config.getoption("--emulate"):
        emulate(arch)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not config.getoption("--fake-gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip("needs an NVIDIA GPU"))
        if item.get_closest_marker("native") and config.getoption("--emulate"):
            item.add_marker(pytest.mark.skip("cannot run in an emulator"))


@pytest.fixture(autouse=True)
def _rehearse_gpu_tests(request):
    if request.config.getoption("--fake-gpu") and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("fake_gpu")


@pytest.fixture
def fake_gpu():
    """CuPy sees one simulated GPU. Yields the record of what it was asked to do."""
    pytest.importorskip("cupy")
    from tests import fake_cupy

    with fake_cupy.fake_gpu() as gpu:
        yield gpu


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a tiny language model."""
    from tests import tiny_models

    tiny_models.save(folder := tmp_path_factory.mktemp("model"))
    return str(folder)
