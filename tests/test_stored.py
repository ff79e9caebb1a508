"""What users stored with earlier releases. The samples in tests/stored were written by those releases."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

import qgen
from tests.support import make_qkv

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"


def upgrade(old, new):
    return subprocess.run(
        [sys.executable, ROOT / "scripts/upgrade_pickle.py", old, new], capture_output=True, text=True
    )


def test_a_pickled_kernel_is_upgraded(tmp_path):
    assert upgrade(STORED / "kernel_v1.pickle", tmp_path / "new").returncode == 0
    loaded, tensors = pickle.loads((tmp_path / "new").read_bytes()), make_qkv()
    assert loaded["kernel"].spec == loaded["spec"]
    np.testing.assert_array_equal(loaded["kernel"](*tensors, softcap=2), qgen.attention(*tensors, softcap=2))


def test_a_failed_upgrade_says_why_and_writes_nothing(tmp_path):
    (tmp_path / "cut").write_bytes((STORED / "kernel_v1.pickle").read_bytes()[:99])
    for new, message in ((tmp_path / "new", "cannot be upgraded: UnpicklingError"), (tmp_path / "cut", "exists")):
        result = upgrade(tmp_path / "cut", new)
        assert result.returncode == 2 and message in result.stderr
    assert [(path.name, path.stat().st_size) for path in tmp_path.iterdir()] == [("cut", 99)]
