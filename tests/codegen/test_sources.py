import re
from pathlib import Path

import qgen
from scripts import generate

ROOT = Path(__file__).parents[2]
TEMPLATES = list((ROOT / "templates").rglob("*.*"))


def test_generated_is_up_to_date():
    stored = {path.name: path.read_text() for path in generate.FOLDER.glob("*.c*")}
    rendered = generate.sources()
    stale = sorted(name for name in stored.keys() | rendered.keys() if stored.get(name) != rendered.get(name))
    assert not stale, "run: python scripts/generate.py"


def test_no_template_or_planner_names_a_format():
    families = {re.sub(r"\d.*", "", name) if "affine" in name else name for name in qgen.formats.names()}
    pattern = re.compile("|".join(families - {"float32", "float16", "bfloat16", "int8"}), re.IGNORECASE)
    files = [*TEMPLATES, *(ROOT / "qgen/codegen").rglob("*.py")]
    assert len(files) > 40
    assert [path.name for path in files if pattern.search(path.read_text())] == []


def test_templates_keep_to_the_line_length():
    lines = ((path.name, line) for path in TEMPLATES for line in path.read_text().splitlines())
    assert [(name, line) for name, line in lines if len(line) > 120] == []
