"""Every built-in format, written with the public constructor. The order of operations decides the bytes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qgen.ir.element import Element
from qgen.ir.encoder import amax, first_largest, rms, round_to
from qgen.ir.format import Format


def _range(x: Any) -> tuple[Any, Any]:
    return x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)


def _over(x: Any, step: Any) -> Any:
    """`x / step`, and 0 where the step is."""
    return np.where(step == 0, 0, x / step)


def _affine(bits: int, block: int, axis: str, name: str) -> Format:
    """MLX's rule: anchor on the end of larger magnitude, then move the step so that 0 is on the grid."""

    def encode(x: Any) -> Any:
        low, high = _range(x)
        step = np.maximum((high - low) / (2**bits - 1), 1e-7)
        anchor_low = np.abs(low) > np.abs(high)
        edge, step = np.where(anchor_low, low, high), np.where(anchor_low, step, -step)
        steps_to_zero = np.rint(edge / step)
        step = np.where(steps_to_zero != 0, edge / steps_to_zero, step)
        bias = np.where(steps_to_zero != 0, edge, 0)
        return (x - bias) / step, step, bias

    return Format(
        name=name, element=f"uint{bits}", block=block, axis=axis, scale="input", bias=True, storage="uint32",
        encode=encode,
    )  # fmt: skip


def _absmax(largest: float, scale: str, least_step: float = 0) -> Callable[[Any], Any]:
    """The rule that maps a block's largest magnitude to the largest element, with the scale as it will be stored."""

    def encode(x: Any) -> Any:
        step = amax(x) / largest
        step = round_to(np.maximum(step, least_step) if least_step else step, scale)
        return (x / step if scale == "e8m0" else _over(x, step)), step

    return encode


def _int8(x: Any, dtype: str) -> Any:
    """JAX stores the largest magnitude itself, and rounds each intermediate to the input's dtype."""
    largest = amax(x)
    return round_to(x * round_to(127.5 / largest, dtype), dtype), largest


def _fp8_block(x: Any) -> Any:
    step = np.maximum(amax(x), 1e-10) / 448
    return x / step, step


def _q8_0(x: Any) -> Any:
    step = amax(x) / 127
    return x * _over(1, step), step


def _q4_0(x: Any) -> Any:
    step = first_largest(x) / -8
    return np.trunc(x * _over(1, step) + 8.5), step


def _q4_1(x: Any) -> Any:
    low, high = _range(x)
    step = (high - low) / 15
    return np.trunc((x - low) * _over(1, step) + 0.5), step, low


# By bits, the step between even levels that gives unit-normal data its least squared error.
_NORMAL_STEPS = {2: 0.9957, 3: 0.586, 4: 0.3352, 5: 0.1881, 6: 0.1041}


def _rotated(bits: int, center: int | None, name: str) -> Format:
    """A rotated row is nearly normal, so its levels follow from its root mean square alone."""
    middle = (2**bits - 1) / 2

    def encode(x: Any) -> Any:
        size = rms(x)
        unit = x * (1 / np.maximum(size, 2.0**-126))
        codes = np.clip(np.floor(unit * (1 / _NORMAL_STEPS[bits])) + 2 ** (bits - 1), 0, 2**bits - 1)
        levels = codes - middle
        if center:  # Keys keep their norm, and so scores their spread.
            return codes, size / np.sqrt(np.square(levels).mean(axis=-1, keepdims=True))
        return codes, _over(size, (unit * levels).mean(axis=-1, keepdims=True))  # Sums of values are then unbiased.

    return Format(
        name=name, element=f"uint{bits}", zero=middle, block="row", scale="relative" if center else "bfloat16",
        rotate=True, center=center, encode=encode,
    )  # fmt: skip


def codebook(levels: Sequence[float], block: int = 64, name: str | None = None) -> Format:
    """A format whose codes index the nearest of 4, 8 or 16 `levels`, under a float16 scale of amax / max|level|."""
    table = Element.parse(levels if not isinstance(levels, str) else list(levels))
    encode = _absmax(max(map(abs, table.levels)), "float16")
    name = name or f"codebook{len(table.levels)}_g{block}"
    return Format(name=name, element=table, block=block, scale="float16", encode=encode)


_words = partial(Format, storage="uint32")
_ggml = partial(Format, block=32, scale="float16", layout="records")

# Each entry takes the name. Formats are built on first use, since building one traces its encoder.
BUILTIN: dict[str, Callable[..., Format]] = {
    **{dtype: partial(Format, element=dtype) for dtype in ("float32", "float16", "bfloat16")},
    **{
        f"affine{bits}_{letter}{block}": partial(_affine, bits, block, axis)
        for letter, axis in (("g", "channel"), ("t", "token"))
        for bits in (2, 3, 4, 5, 6, 8)
        for block in (16, 32, 64, 128)
    },
    "mxfp4": partial(_words, element="e2m1", block=32, scale="e8m0", encode=_absmax(6, "e8m0")),
    "mxfp8": partial(_words, element="e4m3", block=32, scale="e8m0", encode=_absmax(448, "e8m0")),
    "nvfp4": partial(_words, element="e2m1", block=16, scale="e4m3", encode=_absmax(6, "e4m3")),
    "kvfp4": partial(Format, element="e2m1", block=16, scale="e8m0", rounding="away", encode=_absmax(6, "e8m0", 1e-10)),
    "int8": partial(Format, element="int8", block="row", scale="input", gain=1 / 127.5, storage="int8", encode=_int8),
    "fp8_e4m3": partial(Format, element="e4m3"),
    "fp8_e5m2": partial(Format, element="e5m2", saturate=False),
    "fp8_block128": partial(Format, element="e4m3", block=128, ragged=True, scale="float32", encode=_fp8_block),
    "q8_0": partial(_ggml, element="int8", rounding="away", encode=_q8_0),
    "q4_0": partial(_ggml, element="uint4", zero=8, encode=_q4_0),
    "q4_1": partial(_ggml, element="uint4", bias=True, encode=_q4_1),
    **{f"rot{bits}": partial(_rotated, bits, None) for bits in _NORMAL_STEPS},
    **{f"rot{bits}_m64": partial(_rotated, bits, 64) for bits in _NORMAL_STEPS},
}
