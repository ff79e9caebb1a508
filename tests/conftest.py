import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import has_gpu

# Most examples compile a kernel, so each test says how few it needs; scripts/fuzz.py draws many.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), print_blob=True
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Keeps the user's kernels and tunings out of the tests, and the tests' kernels for the next run.
    os.environ.setdefault("QGEN_CACHE_DIR", str(config.rootpath / ".kernel_cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
