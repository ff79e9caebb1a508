import json
import subprocess
import sys

import numpy as np
import pytest

import qgen
from qgen import store
from qgen.cli import doctor, main
from qgen.cli.evaluate import read_text
from qgen.errors import BackendUnavailableError
from tests.support import needs_nvrtc


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("qgen.cli.variant.why_no_gpu", lambda: "none is wanted")

    def run(*arguments):
        assert main(arguments) == 0, capsys.readouterr().err
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


@needs_nvrtc
@pytest.mark.slow
def test_run_does_the_main_job(run):
    report = run("run", "--json")
    assert (report["q_heads"], report["kv_heads"], report["head_dim"]) == (32, 8, 128)
    lines = [(each["backend"], each["k_format"], each["tokens"]) for each in report["results"]]
    formats = "affine4_g64", "affine8_g64", "float16"
    assert lines == [(name, f, tokens) for name, tokens in (("cpu", 32768), ("sim:sm_90", 300)) for f in formats]
    assert all(0 < each["error"] < 2e-3 for each in report["results"])
    assert report["results"][0]["cache_bytes"] == 2 * 8 * 32768 * 72


def test_run_without_nvrtc_says_what_to_install(run, monkeypatch):
    def missing():
        raise BackendUnavailableError("run: pip install it")

    monkeypatch.setattr("qgen.runtime.nvrtc.version", missing)
    output = run("run", "--kv", "affine4_g64", "--tokens", "100")
    assert "not checked in the simulator: run: pip install it" in output and "GB/s" in output


def test_run_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr("qgen.tuning.workload.Workload.error", lambda self: float("nan"))
    assert main(["run", "--kv", "affine4_g64", "--tokens", "100", "--target", "cpu"]) == 1
    assert "beyond the error bound" in capsys.readouterr().err


def test_emit(run, tmp_path):
    assert "KERNEL(Config::THREADS, 1) prefill" in run("emit", "--target", "sm_80", "--phase", "prefill")
    run("emit", "--target", "neon", "--k", "q4_0", "-o", str(tmp_path / "kernel.cpp"))
    assert "RECORD_BYTES = 18" in (tmp_path / "kernel.cpp").read_text()


@needs_nvrtc
def test_explain(run):
    report = run("explain", "--json")
    assert (report["spill_bytes"], report["bound"]) == (0, "memory") and 0 < report["occupancy"] <= 1
    assert report["registers"] <= 255 and report["shared_bytes"] > 0 and 0.1 < report["instructions_per_kv_byte"] < 0.22
    assert "not a measurement" in run("explain", "--dtype", "float32", "--head-dim", "64")


@needs_nvrtc
def test_explain_counts_shared_memory_and_the_rate_of_mma_sync(run):
    report = run("explain", "--phase", "prefill", "--json")
    rows, keys, clocks = report["schedule"]["rows"], report["schedule"]["keys"], report["estimated_tile_clocks"]
    flops = 2 * rows * keys * (128 + 128)
    assert clocks["tensor cores"] == pytest.approx(flops / 4096 / 0.63)
    assert clocks["shared memory"] >= rows // 16 * keys * (128 + 128) * 2 / 128  # Each warp reads all of K and V.
    assert report["bound"] == "shared memory"
    assert report["estimated_ceiling_tflops"] == pytest.approx(flops / clocks["shared memory"] * 132 * 1.75e-3)


@needs_nvrtc
def test_explain_reads_a_wgmma_kernel(run):
    report = run("explain", "--phase", "prefill", "--target", "sm_90a", "--json")
    consumer, producer = report["instructions_per_trip"], report["producer_instructions_per_trip"]
    clocks = report["estimated_tile_clocks"]
    assert (report["schedule"]["kernel"], report["mma_per_trip"], clocks["tensor cores"]) == ("wgmma_prefill", 16, 2048)
    assert clocks["issue"] == 2 * consumer + producer and consumer > 64 and producer > 32
    # Each consumer reads all of K and V, and the producer writes them.
    assert clocks["shared memory"] >= 3 * 128 * (128 + 128) * 2 / 128


def test_v_may_be_the_first_channels_of_k(run):
    flags = "--head-dim", "128", "--v-head-dim", "64", "--kv", "affine4_g64", "--tokens", "100", "--target", "cpu"
    (result,) = run("run", *flags, "--v-in-k", "--json")["results"]
    assert result["cache_bytes"] == 8 * 100 * 72 and 0 < result["error"] < 2e-3


def test_formats(run, tmp_path):
    np.save(tmp_path / "data.npy", np.tile(np.float32([500, 448]), (3, 40)))
    rows = {row["name"]: row for row in run("formats", str(tmp_path / "data.npy"), "--json")["formats"]}
    assert list(rows) == qgen.formats.names() and "skipped" in rows["affine4_g32"]
    del rows["fp8_e4m3"]["name"]
    assert rows["fp8_e4m3"] == pytest.approx(
        {"bits_per_value": 8, "mse": 1352, "mae": 26, "psnr": 22.67, "relative_error": 0.07746}, 1e-3
    )
    assert "PSNR" in run("formats")


def test_doctor(run):
    assert run("doctor", "--json")["backends"]["cpu"]["works"]
    assert "loads NVRTC 13.0" in doctor.mismatches(["cupy-cuda12x"], (12, 9), (13, 0), (13, 0))[0]
    assert "driver runs 12.4" in doctor.mismatches(["cupy-cuda13x"], (13, 0), (13, 0), (12, 4))[0]
    assert doctor.mismatches(["cupy-cuda12x"], (12, 9), (12, 8), (13, 0)) == []


def test_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("QGEN_CACHE_DIR", str(tmp_path))
    store.fetch(("key",), lambda: b"kernel")
    assert run("cache", "--json")["entries"] == 1
    assert "deleted 1" in run("cache", "--clear") and not store.entries()


def test_compile_takes_flags_or_files(run, tmp_path):
    (tmp_path / "spec.json").write_text('{"head_dim": 16, "gqa": 32, "dtype": "float32"}', "utf-16")
    by_flags = run("compile", "--head-dim=16", "--gqa=32", "--dtype=float32", "--kv=float32", "--json")
    assert by_flags == run("compile", str(tmp_path / "spec.json"), "--json")
    assert (by_flags["backend"], by_flags["kernels"]) == ("cpu", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_text_file_with_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "text").write_bytes("\ufeffcaf\u00e9\r\nau lait\r".encode(encoding))
    assert read_text(tmp_path / "text") == "caf\u00e9\nau lait\n"


def test_a_text_file_with_no_mark_is_utf_8(tmp_path):
    (tmp_path / "text").write_bytes("\u6f22 \U0001f600".encode())
    assert read_text(tmp_path / "text") == "\u6f22 \U0001f600"


@pytest.mark.parametrize(
    "content",
    [
        *(b"some text."[:at] + b"\0" + b"some text."[at + 1 :] for at in (0, 1, 7)),
        *("\ufeffcaf\u00e9".encode(name) for name in ("utf-32-le", "utf-32-be")),
        *("cafe".encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")),
        "caf\u00e9".encode("latin-1"),
        "cafe".encode("utf-16")[:-1],
    ],
)
def test_any_other_text_is_refused(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(qgen.QgenError, match="save it as UTF-8"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("dtype", ["bfloat16", ">f4"])
def test_formats_reads_bfloat16_and_the_other_byte_order(run, tmp_path, dtype):
    np.save(tmp_path / "data.npy", np.tile([512, 448], (3, 40)).astype(dtype))
    rows = run("formats", str(tmp_path / "data.npy"), "--dtype", "bfloat16", "--json")["formats"]
    errors = {row["name"]: row.get("mae") for row in rows}
    assert (errors["bfloat16"], errors["fp8_e4m3"]) == (0, 32)


def test_a_damaged_array_is_one_line(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.ones((2, 32), "f4"))
    np.savez(tmp_path / "a.npz", np.ones((2, 32), "f4"))
    array, archive = (tmp_path / "a.npy").read_bytes(), (tmp_path / "a.npz").read_bytes()
    edits = (
        (b"}", b" "),
        (b"(2, 32)", b"(-2, 3)"),
        (b"'<f4'", b"'f2,('"),
        (b"'<f4'", b"'<V2'"),
        (b"'descr'", b"[]     "),
    )
    for content in (b"", array[:9], array[:60], array[:-1], archive, archive[:99], *(array.replace(*e) for e in edits)):
        (tmp_path / "a.npy").write_bytes(content)
        assert main(["formats", str(tmp_path / "a.npy")]) == 2
        error = capsys.readouterr().err
        assert error.count("\n") == 1 and "a.npy" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --kv affine4", "nearest are affine4"),
        ("run --head-dim 80 --kv affine4_g32", "groups that fit"),
        ("run --dtype float64", "float64"),
        ("run --tokens many", "--tokens"),
        ("run --dtype f2,(", "it must be float16"),
        ("formats --dtype f2,(", "it must be float16"),
        *((f"run {flag} {10**30}", flag) for flag in ("--tokens", "--queries", "--batch", "--kv-heads")),
        (f"run --target cpu --tokens {2**30} --batch 65536 --kv-heads 65536", "more than this machine's memory"),
        (f"tune --tokens {10**30}", "--tokens"),
        ("tune --target cpu --budget nan", "--budget"),
        ("compile README.md", "README.md: the spec is not valid JSON"),
        ("compile spec.json --causal", "not both"),
        ("emit --target sm_70", "sm_75"),
        ("emit --target cuda:sm_80", "'cuda:sm_90a'"),
        ("emit --v-head-dim 0", "v_head_dim"),
        ("emit --v-head-dim 192 --v-in-k", "at most K's 128"),
        ("emit --k q8_0 --v q4_0 --v-in-k", "one format"),
        ("emit --phase encode", "'decode'"),
        ("emit -o no/such/folder", "No such file"),
        ("explain --target cpu", "reads CUDA kernels"),
        ("formats pyproject.toml", "not a .npy"),
        ("eval model --kv 3bit", "'3bit' is unknown"),
        ("eval model --kv rot6/rot9", "read as K/V: format 'rot9' is unknown"),
        ("eval model --kv no/such.json", "no/such.json: No such file"),
        ("eval model --kv README.md", "README.md: the policy is not valid JSON"),
        ("eval model --text qgen/py.typed", "is empty"),
        ("ran", "No such command"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, message, capsys, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("\n") == 1 and message in output.err


def test_as_a_module():
    output = subprocess.run([sys.executable, "-m", "qgen", "--version"], capture_output=True, text=True).stdout
    assert output == f"qgen {qgen.__version__}\n"
