"""What users stored with earlier releases. The samples in tests/stored were written by those releases."""

import copy
import pickle
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import qgen
from qgen.cli import main
from qgen.ir.schedule import CheckedSchedule, Schedule
from qgen.runtime import tunings
from tests.support import make_qkv, normal

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"
CODEBOOK = qgen.formats.codebook([-1, -0.3, 0.3, 1], block=32)


def upgrade(old, new):
    return subprocess.run([sys.executable, "-m", "qgen", "upgrade", old, new], capture_output=True, text=True)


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


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"", "new", "old cannot be upgraded: EOFError"),
        (b"N.text", "new", "old cannot be upgraded: UnpicklingError"),
        (b"cmy_models\nModel\n.", "new", "old needs my_models; install it, or set PYTHONPATH"),
        (b"N.", "absent/new", "absent/new: No such file or directory"),
    ],
)
def test_an_upgrade_names_what_is_wrong(old, new, message, tmp_path, capsys):
    (tmp_path / "old").write_bytes(old)
    assert main(["upgrade", str(tmp_path / "old"), str(tmp_path / new)]) == 2
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["old"]


def test_an_upgrade_needs_no_compiler_and_only_the_extras_that_the_pickle_names(tmp_path):
    hide = "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers', 'cupy', 'cuda', 'ziglang'])"
    each = "print(*(main(['upgrade', old, old.rpartition('/')[2]]) for old in sys.argv[1:]))"
    files = [STORED / f"{name}_v1.pickle" for name in ("kernel", "kvcache", "model_cache")]
    result = subprocess.run(
        [sys.executable, "-c", f"{hide}; from qgen.cli import main; {each}", *files], capture_output=True, text=True,
        cwd=tmp_path, env={"PATH": "", "PYTHONPATH": str(ROOT), "QGEN_CACHE_DIR": str(tmp_path / "cache")},
    )  # fmt: skip
    assert result.stdout == "0 0 2\n" and 'pip install ".[transformers]"' in result.stderr


def test_an_upgrade_keeps_every_pickle_of_a_file_and_those_that_are_current(tmp_path):
    old = b"".join((STORED / name).read_bytes() for name in ("kvcache_v1.pickle", "objects_v2.pickle"))
    (tmp_path / "old").write_bytes(old)
    assert main(["upgrade", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    with (tmp_path / "new").open("rb") as file:
        cache, current = pickle.load(file), pickle.load(file)
    assert cache.seq_lens.tolist() == [73, 63] and current["kernel"].spec == qgen.AttentionSpec(head_dim=64)
    np.testing.assert_array_equal(current["cache"].dequantize(), current["cache.values"])


@pytest.mark.parametrize("name", ["kernel", "kvcache", "model_cache"])
def test_a_pickle_that_needs_the_upgrade_names_the_command(name):
    if name == "model_cache":
        pytest.importorskip("transformers")
    with pytest.raises(qgen.QgenError, match="run: qgen upgrade OLD NEW"):
        pickle.loads((STORED / f"{name}_v1.pickle").read_bytes())


def test_an_upgraded_cache_keeps_its_subclass(tmp_path, monkeypatch):
    subclass = type("MyCache", (qgen.KVCache,), {"__module__": "qgen.kvcache.cache"})
    monkeypatch.setattr("qgen.kvcache.cache.MyCache", subclass, raising=False)
    (tmp_path / "old").write_bytes((STORED / "kvcache_v1.pickle").read_bytes().replace(b"KVCache", b"MyCache"))
    assert main(["upgrade", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    cache = pickle.loads((tmp_path / "new").read_bytes())
    assert type(cache) is subclass and cache.seq_lens.tolist() == [73, 63]


def test_a_kernel_keeps_its_subclass_and_what_was_added(tmp_path, monkeypatch):
    subclass = type("MyKern", (qgen.Kernel,), {"__module__": "qgen.ops.kernel"})
    monkeypatch.setattr("qgen.ops.kernel.MyKern", subclass, raising=False)
    old = (STORED / "kernel_v1.pickle").read_bytes().replace(b"Kernel", b"MyKern")
    (tmp_path / "old").write_bytes(old.replace(b"_machine", b"nickname"))  # It stands for a user's attribute.
    assert main(["upgrade", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    assert main(["upgrade", str(tmp_path / "new"), str(tmp_path / "again")]) == 0
    kernel = pickle.loads((tmp_path / "again").read_bytes())["kernel"]
    for each in (kernel, copy.copy(kernel), copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert type(each) is subclass and each.__reduce__()[2].keys() == {"nickname"}


def test_a_kernels_subclass_may_have_slots_or_choose_its_state():
    class Slotted(qgen.Kernel):
        __slots__ = ("note",)

    class Locked(qgen.Kernel):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "lock"}

    slotted, locked = (kind(qgen.AttentionSpec(head_dim=64), "cpu") for kind in (Slotted, Locked))
    slotted.note, locked.note, locked.lock = "kept", "kept", threading.Lock()
    assert copy.deepcopy(slotted).note == copy.deepcopy(locked).note == "kept"


def test_an_upgrade_keeps_a_pickled_class(tmp_path):
    (tmp_path / "old").write_bytes(pickle.dumps((partial(qgen.KVCache, "q4_0", 3, 1, 64), qgen.Kernel)))
    assert main(["upgrade", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    make_cache, kernel_class = pickle.loads((tmp_path / "new").read_bytes())
    assert make_cache().seq_lens.tolist() == [0, 0, 0] and kernel_class is qgen.Kernel


def test_a_subclass_may_take_no_arguments():
    class Cache(qgen.KVCache):
        def __init__(self):
            super().__init__("float16", 3, 1, 64)

    class Kernel(qgen.Kernel):
        def __init__(self):
            super().__init__(qgen.AttentionSpec(head_dim=64), "cpu")

    assert Cache().copy().batch == 3 and Kernel().target == "cpu"


def stored_arrays(name):
    with np.load(STORED / "values_v1.npz") as file:
        return {key.removeprefix(f"{name}."): file[key] for key in file if key.startswith(f"{name}.")}


@pytest.mark.parametrize("name", ["affine4_t32", "affine2_t16", "affine3_g16", "q4_1", "codebook"])
def test_stored_bytes_keep_their_values(name):
    parts = stored_arrays(name)
    values = parts.pop("values")
    tensor = qgen.QTensor(CODEBOOK if name == "codebook" else name, **parts, dtype="float16")
    for dequantize in (qgen.dequantize, qgen.reference.dequantize):
        np.testing.assert_array_equal(dequantize(tensor), values, strict=True)


def test_pickled_objects_load_unchanged():
    tensor, policy, spec = pickle.loads((STORED / "objects_v1.pickle").read_bytes())
    assert (tensor.format.name, tensor.tensor_scale) == ("affine4_t32", None)
    np.testing.assert_array_equal(qgen.dequantize(tensor), stored_arrays("affine4_t32")["values"], strict=True)
    assert policy == qgen.KVPolicy(k="q8_0", v="q8_0", keep_first=0, keep_recent=5)
    assert spec == qgen.AttentionSpec(head_dim=64, gqa=2, softcap=True)


def test_a_spec_with_a_users_format_opens():
    assert qgen.AttentionSpec.from_json((STORED / "spec_codebook_v1.json").read_text()) == qgen.AttentionSpec(
        head_dim=64, gqa=3, k_format=CODEBOOK, v_format="affine4_t32", causal=True, window=True
    )


def test_a_spec_with_rotated_formats_and_the_flags_of_0_2_opens():
    spec = qgen.AttentionSpec.from_json((STORED / "spec_rotated_v1.json").read_text())
    assert spec == qgen.AttentionSpec(head_dim=64, k_format=qgen.formats.get("rot4_m64"), key_blocks=True, v_in_k=True)


def test_objects_that_0_2_pickled_load_unchanged():
    loaded = pickle.loads((STORED / "objects_v2.pickle").read_bytes())
    for name in ("rotated", "scaled_by_head"):
        np.testing.assert_array_equal(qgen.reference.dequantize(loaded[name]), loaded[f"{name}.values"], strict=True)
    assert loaded["policy"] == qgen.KVPolicy("rot4_m64", "rot3", keep_first=4, keep_recent=8)
    assert (loaded["kernel"].spec, loaded["kernel"].target) == (qgen.AttentionSpec(head_dim=64), "cpu")
    cache = loaded["cache"]
    np.testing.assert_array_equal(cache.dequantize(), loaded["cache.values"])
    cache.append(*normal(0, (2, 1, 1, 3, 32), "float16"))
    assert cache.seq_lens.tolist() == [83]


def test_policies_open():
    one, each = ((STORED / name).read_bytes() for name in ("policy_v1.json", "policy_layers_v1.json"))
    assert qgen.KVPolicy.from_json(one) == qgen.KVPolicy("rot4_m64", "rot3", keep_first=4, keep_recent=128)
    assert qgen.KVPolicy.layers_from_json(each) == ["4bit", qgen.KVPolicy("rot6", CODEBOOK, keep_recent=16), "q8_0"]


def test_tunings_open(monkeypatch):
    monkeypatch.setattr(tunings, "path_for", lambda device: STORED / "tunings_v1.json")
    (tuning,) = tunings.load("NVIDIA H100, sm_90")
    assert (tuning.spec.head_dim, tuning.spec.gqa, tuning.spec.v_format.name) == (128, 4, "affine4_g64")
    assert (tuning.schedule, tuning.seconds) == (Schedule(kernel="decode", rows=8, keys=128, warps=4, stages=4), 1.0)


def test_tunings_of_wgmma_kernels_open_with_their_digests(monkeypatch):
    monkeypatch.setattr(tunings, "path_for", lambda device: STORED / "tunings_wgmma_v1.json")
    (tuning,) = tunings.load("NVIDIA H100, sm_90a")
    assert (tuning.spec.head_dim, tuning.spec.gqa, tuning.spec.k_format.name) == (128, 4, "float16")
    knobs = {"kernel": "wgmma_prefill", "rows": 128, "keys": 128, "warps": 12, "stages": 2}
    digest = "47c0e688137cc4d18ffa6988592029bfff07ab26525abc05048895c04807a6fc"
    assert tuning.schedule == CheckedSchedule(**knobs, digest=digest)


@pytest.mark.parametrize(
    ("format", "text", "values"),
    [
        # Two rows of codes, then their scales (1 and 2), then their biases (0.5 and -1).
        ("affine2_g16", "e4e4e4e4 1b1b1b1b 003c 0040 0038 00bc", [[0.5, 1.5, 2.5, 3.5] * 4, [5, 3, 1, -1] * 4]),
        # The scale (2) is followed by padding to a whole word of codes.
        ("nvfp4", "21212121 21212121 40 ffffff", [[1, 2] * 8]),
        # The scale (2) follows padding to its own size.
        ("fp8_block128", "38 40 c4 ff 00000040", [[2, 4, -6]]),
        # A record holds its own scale (0.5).
        ("q4_0", "0038" + "a9" * 16, [[0.5] * 16 + [1] * 16]),
    ],
)
def test_version_1_of_the_buffer_layout(format, text, values):
    buffer, shape = np.frombuffer(bytes.fromhex(text), np.uint8).copy(), np.shape(values)
    assert qgen.formats.nbytes(format, shape) == len(buffer)
    assert qgen.reference.dequantize(qgen.QTensor.from_buffer(format, buffer, shape)).tolist() == values


def test_a_pickled_cache_is_upgraded(tmp_path):
    assert upgrade(STORED / "kvcache_v1.pickle", tmp_path / "new").returncode == 0
    cache, values = pickle.loads((tmp_path / "new").read_bytes()), np.load(STORED / "values_v1.npz")
    assert cache.seq_lens.tolist() == [73, 63]
    np.testing.assert_array_equal(cache.dequantize(), (values["kvcache.k"], values["kvcache.v"]))
    cache.append(*np.ones((2, 2, 1, 40, 32), "f2"))
    np.testing.assert_array_equal(cache.dequantize()[0][:, :, :50], values["kvcache.k"][:, :, :50])
