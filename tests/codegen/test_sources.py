import re
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

import qgen
from qgen.codegen import quantize
from qgen.codegen.cuda import decode
from qgen.codegen.features import Features
from qgen.errors import CompileError
from qgen.ir.target import Target
from qgen.runtime import cxx, host, nvrtc
from scripts import generate
from tests.support import needs_nvrtc

ROOT = Path(__file__).parents[2]
TEMPLATES = list((ROOT / "templates").rglob("*.*"))


@pytest.fixture(scope="module")
def rendered():
    return generate.sources()


def test_generated_is_up_to_date(rendered):
    stored = {path.name: path.read_text() for path in generate.FOLDER.glob("*.c*")}
    stale = sorted(name for name in stored.keys() | rendered.keys() if stored.get(name) != rendered.get(name))
    assert not stale, "run: python scripts/generate.py"


def test_a_source_opens_with_its_variant_and_schedule(rendered):
    openings = {name: source.partition("\n\n")[0] for name, source in rendered.items()}
    assert [name for name, text in openings.items() if not re.search(r"// Variant .*// Schedule ", text, re.S)] == []
    opening, source = openings["decode_fp8_paged_sm_80.cu"], rendered["decode_fp8_paged_sm_80.cu"]
    assert "head_dim=128, v_head_dim=128, gqa=4, dtype=bfloat16, out_dtype=bfloat16, softcap, paged\n" in opening
    assert re.search(r"kernel=decode, .* stages=(\d)", opening)[1] == re.search(r"int STAGES = (\d)", source)[1]
    assert "uint4, a scale and a bias in float16 for each 64 channels" in openings["quantize_affine4_sm_90.cu"]


def test_the_name_of_a_format_is_not_in_its_source():
    format = qgen.Format(name="my_own_name", element=[-3.0, -0.25, 0.5, 7.0])
    source = generate.attention("avx2", "decode", format)
    assert "// K         table2\n" in source and "my_own_name" not in source


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_a_cpu_source_builds_whole_and_with_no_warning(phase, tmp_path):
    target = host.host_target()
    command = [*cxx.find_compiler().command, *cxx.compile_flags(target, exact=False), "-O0", "-Werror", "-x", "c++"]
    source = generate.attention(target.arch, phase, "affine4_g64")
    result = subprocess.run([*command, "-c", "-", "-o", tmp_path / "o"], input=source, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def unreachable_share(source):
    """A count that shares nothing with qgen's own: it deletes functions and structs that are named nowhere else."""
    code = whole = re.sub(r"//.*", "", source)
    definition = r"(?m)^(?:template .*?\s)?(?:INLINE [^(\n]*? |struct )(\w+)(?:\(| [{:]).*\n(?: .*\n|\n)*(?:\}.*)?"
    while True:
        uses, bodies = Counter(re.findall(r"\w+", code)), {}
        for match in re.finditer(definition, code):
            bodies.setdefault(match[1], []).append(match[0])
        unused = [name for name in bodies if uses[name] == re.findall(r"\w+", "".join(bodies[name])).count(name)]
        if not unused:
            return 1 - len(code) / len(whole)
        for body in (body for name in unused for body in bodies[name]):
            code = code.replace(body, "")


def test_under_a_tenth_of_a_source_is_unreachable(rendered):
    assert [name for name, source in rendered.items() if unreachable_share(source) >= 0.1] == []
    without_kernel = rendered["dequantize_mxfp4_sm_90.cu"].rpartition("KERNEL(")[0]
    assert unreachable_share(without_kernel) > 0.1


@pytest.mark.parametrize(
    ("render", "function", "needs", "lacks"),
    [
        (partial(generate.attention, "avx2", "decode"), "load_narrow_codes", "affine3_g64", "q8_0"),
        (partial(generate.attention, "avx2", "prefill"), "load_scales", "int8", "bfloat16"),
        (partial(generate.attention, "sm_80", "decode"), "float_pair", "mxfp4", "affine4_g64"),
        (partial(generate.attention, "sm_80", "prefill"), "value_at", "q8_0", "float16"),
        (partial(generate.attention, "sm_90a", "prefill"), "CodeHadamard", "rot4", "affine4_g64"),
        (partial(generate.conversion, "avx2", encodes=True), "TokenBlocks", "affine2_t32", "q4_0"),
        (partial(generate.conversion, "sm_80", encodes=True), "PairwiseSum", "rot4", "affine4_g64"),
    ],
)
def test_a_feature_is_only_in_the_sources_whose_formats_have_it(render, function, needs, lacks):
    assert function in render(needs) and function not in render(lacks)


@pytest.fixture
def leave_out(monkeypatch, tmp_path):
    """No broken source stays in a cache, or among the temporary files."""
    monkeypatch.setattr(quantize, "_module", quantize._module.__wrapped__)
    monkeypatch.setattr(decode, "_kernel", decode._kernel.__wrapped__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return lambda feature: monkeypatch.setattr(Features, feature, False)


@pytest.mark.parametrize(
    ("feature", "format"),
    [
        ("byte_scales", "mxfp4"),
        ("floats", "mxfp4"),
        ("tables", qgen.Format(name="table", element=[-3.0, -0.25, 0.5, 7.0])),
        ("wide_codes", "bfloat16"),
        ("codes_in_order", "q8_0"),
        ("token_blocks", "affine2_t32"),
    ],
)
def test_an_encoder_without_a_feature_of_its_format_does_not_compile(leave_out, feature, format):
    leave_out(feature)
    target = host.host_target()
    with pytest.raises(CompileError, match=r"static.assert"):
        cxx.build_library("quantize", generate.conversion(str(target), format, True), target)


@needs_nvrtc
def test_a_decode_kernel_without_its_rotation_does_not_compile(leave_out):
    leave_out("rotation")
    with pytest.raises(CompileError, match=r"static_assert\(!F::IN_RUNS\)"):
        nvrtc.compile_ptx(generate.attention("sm_80", "decode", "rot3"), Target("sm_80"))


def test_no_template_or_planner_names_a_format():
    families = {re.sub(r"\d.*", "", name) if "affine" in name else name for name in qgen.formats.names()}
    pattern = re.compile("|".join(families - {"float32", "float16", "bfloat16", "int8"}), re.IGNORECASE)
    files = [*TEMPLATES, *(ROOT / "qgen/codegen").rglob("*.py")]
    assert len(files) > 40
    assert [path.name for path in files if pattern.search(path.read_text())] == []


def test_templates_keep_to_the_line_length():
    lines = ((path.name, line) for path in TEMPLATES for line in path.read_text().splitlines())
    assert [(name, line) for name, line in lines if len(line) > 120] == []
