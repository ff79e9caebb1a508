"""scripts/seed_bugs.py is too slow for CI, so this holds its bugs to today's code."""

import pytest

from scripts.seed_bugs import BUGS, ROOT


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_can_still_be_planted(name):
    bug = BUGS[name]
    assert (ROOT / bug.file).read_text().count(bug.right) == 1 and (ROOT / "tests" / bug.test_file).is_file()
