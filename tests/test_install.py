"""A fresh environment with only the CPU's dependencies runs qgen outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qgen

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs(source, tmp_path):
    environment = os.environ | {"QGEN_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, pip = tmp_path / "venv/bin/python", (sys.executable, "-m", "pip", "--disable-pip-version-check")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob(f"qgen_attention-{qgen.__version__}-py3-none-any.whl")
    run(*pip, "--python", python, "install", "--no-compile", requirement)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert run(python, "-c", f"{example}print(qgen.__file__)").splitlines()[-1].startswith(str(tmp_path / "venv"))
    results = json.loads(run(python.with_name("qgen"), "run", "--tokens", "1000", "--json"))["results"]
    assert len(results) == 3 and all(each["backend"] == "cpu" and each["error"] <= each["bound"] for each in results)
