"""A `4bit` KVCache on the CPU: a step that mixes prefill and decode, one after many crops, and saving and loading."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmarking import Race, Report, argument_parser

import qgen

HEADS, KV_HEADS, DIM = 32, 8, 128
RANDOM = np.random.default_rng(0)


def normal(batch: int, heads: int, tokens: int) -> np.ndarray:
    return RANDOM.standard_normal((batch, heads, tokens, DIM), np.float32).astype(np.float16)


def filled(batch: int, tokens: int) -> qgen.KVCache:
    cache, new = qgen.KVCache("4bit", batch, KV_HEADS, DIM), normal(batch, KV_HEADS, min(tokens, 1024))
    for _ in range(tokens // new.shape[2]):
        cache.append(new, new)
    return cache


def stepper(counts: list[int]) -> tuple[Callable[[], Any], np.ndarray]:
    """A step that gives the requests that many tokens and then crops them, and its last request's first output."""
    cache, rows = filled(len(counts), 1024), max(counts)
    q, new = normal(len(counts), HEADS, rows), normal(len(counts), KV_HEADS, rows)
    seen = [np.concatenate([old[-1:], new[-1:, :, :1]], axis=2) for old in cache.dequantize()]
    cache.reserve(rows)

    def step() -> Any:
        out = cache.attend(q, new, new, lengths=counts, causal=True)
        cache.crop(counts)
        return out[-1:, :, :1]

    return step, qgen.reference.attention(q[-1:, :, :1], *seen)


def race_mixed() -> Race:
    race = Race("one request adds 512 tokens and 31 add one, to 1,024 each")
    (long, _), (short, expected) = stepper([512]), stepper([1] * 31)
    race.add("in two steps", lambda: (long(), short())[1], expected, 2e-3, role="peer")
    race.add("in one step", *stepper([512] + [1] * 31), 2e-3)
    return race


def race_cropped() -> Race:
    race, q = Race("decode over 2,037 tokens"), normal(1, HEADS, 1)
    fresh, cropped, new = filled(1, 97), filled(1, 97), normal(1, KV_HEADS, 300)
    for _ in range(20):
        fresh.append(new[:, :, :97], new[:, :, :97])
        cropped.append(new, new)
        cropped.crop(203)
    for name, cache, role in (("a fresh cache", fresh, "peer"), ("after 20 crops into a block", cropped, "qgen")):
        race.add(name, partial(cache.attend, q), qgen.reference.attention(q, *cache.dequantize()), 2e-3, role=role)
    return race


def race_files(folder: Path, tokens: int) -> Race:
    cache, q = filled(4, tokens), normal(4, HEADS, 1)
    cache.save(saved := folder / "saved")
    race = Race(f"a file of {saved.stat().st_size / 1e6:,.0f} MB")
    check = {"expected": cache.attend(q), "tolerance": 1e-3, "nbytes": saved.stat().st_size}

    def attended(path: Path) -> Callable[[Any], Any]:
        return lambda _: qgen.KVCache.load(path).attend(q)

    copy, again = folder / "copy", folder / "again"
    race.add("a file copy", partial(shutil.copyfile, saved, copy), output=attended(copy), role="peer", **check)
    race.add("save", partial(cache.save, again), output=attended(again), **check)
    race.add("load", partial(qgen.KVCache.load, saved), output=lambda loaded: loaded.attend(q), **check)
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=65536, help="in each of the saved cache's four requests")
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report, tempfile.TemporaryDirectory() as folder:
        for make in (race_mixed, race_cropped, partial(race_files, Path(folder), arguments.tokens)):
            report.add(make().run(report.rounds))
