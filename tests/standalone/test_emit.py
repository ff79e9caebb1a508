"""What `qgen emit --standalone` writes and refuses, short of building it."""

import re
import stat
from pathlib import Path

import pytest

from qgen import AttentionSpec
from qgen.cli import main
from qgen.codegen.standalone.source import standalone_source
from qgen.errors import ArgumentError
from qgen.ir.target import Target
from tests.standalone.caller import emit


@pytest.mark.parametrize(
    "name", ["", "2x", "a b", "a\n", "f(){}", "é", "_x", "a__b", "x_", "x" * 49, "int", "class", "main", "qgen", "INF"]
)
def test_a_name_must_be_a_free_identifier(name, tmp_path, capsys):
    assert main(["emit", "--standalone", "--target", "avx2", "--name", name, "-o", str(tmp_path / "x.cpp")]) == 2
    assert "the name" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_name_needs_standalone(capsys):
    assert main(["emit", "--name", "attend"]) == 2
    assert "--standalone" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["mask", "bias", "key_blocks", "batch_invariant", "mask_mod"])
def test_options_that_need_python_are_refused(option):
    spec = AttentionSpec(head_dim=64, **{option: (lambda b, h, q, kv: q > kv) if option == "mask_mod" else True})
    with pytest.raises(ArgumentError, match=f"cannot have {option}"):
        standalone_source(spec, Target("avx2"), "decode", "attend")


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        ("--kv q4_0", ["k_codes uint8 [batch, kv_heads, kv_len, 72] rows at multiples of 8", "(code - 8) * scale,"]),
        ("--k affine2_t32", ["k_scales float16 [batch, kv_heads, ceil(kv_len / 32), 128]", "Each 32 tokens of a"]),
        ("--k rot4_m64 --paged", ["k_biases int32 [pages, kv_heads, page_size / 64, 34]", "+ mean * step"]),
        ("--kv float16 --v-head-dim 64 --v-in-k", ["plain float16 values. V is K's first 64 channels"]),
    ],
)
def test_the_file_opens_with_its_layout(flags, facts, tmp_path):
    manual = emit(tmp_path, "attend", f"{flags} --target sm_80").read_text().partition("*/")[0]
    words = " ".join(re.sub(r"\n \*", " ", manual).split())
    assert [fact for fact in facts if fact not in words] == []


def test_a_file_is_written_whole_or_not_at_all(tmp_path, monkeypatch, capsys):
    path, link = tmp_path / "kernel.cpp", tmp_path / "link.cpp"
    path.write_text("old")
    path.chmod(0o640)
    link.symlink_to(path)
    arguments, write_bytes = ["emit", "--target", "avx2", "-o", str(link)], Path.write_bytes

    def fill_disk(self, content):
        write_bytes(self, content[:100])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_disk)
        assert main(arguments) == 2
    assert f"{link}: No space" in capsys.readouterr().err
    assert path.read_text() == "old" and sorted(tmp_path.iterdir()) == [path, link]

    assert main(arguments) == 0
    assert link.is_symlink() and "namespace qgen" in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o640
    (tmp_path / "usual").touch()
    assert emit(tmp_path, "fresh", "--target avx2").stat().st_mode == (tmp_path / "usual").stat().st_mode
