"""Every code block in the docs runs, and every link leads somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from qgen.cli import main
from qgen.runtime import tunings
from tests.support import HAS_NVRTC

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_code_blocks_run(page, request, tmp_path, monkeypatch):
    if page.name == "tuning.md" and not HAS_NVRTC:
        pytest.skip("needs NVRTC")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tunings, "path_for", lambda device: tmp_path / "tunings" / "device.json")
    request.addfinalizer(tunings.forget)
    names = {}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "python":
            if "HuggingFaceTB" in code:
                code = re.sub(r"HuggingFaceTB/[\w-]+", request.getfixturevalue("saved_model"), code)
            exec(compile(code, str(page), "exec"), names)
            continue
        if (page.name, language) == ("standalone.md", "c"):  # tests/standalone builds and runs it.
            continue
        assert language == "sh"
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            if program == "qgen":
                assert main(arguments) == 0
            else:  # these install qgen, so it is CI that runs them
                assert f"\n{program}\n" in (ROOT / ".ci/run").read_text()


def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall("#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
