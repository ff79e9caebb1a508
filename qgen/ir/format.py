"""A quantized format, as data."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import validate
from qgen.ir.dtypes import FLOATS, LARGEST
from qgen.ir.element import Element
from qgen.ir.encoder import encoder_of, trace_encoder
from qgen.ir.expr import Program
from qgen.ir.rounding import to_nearest

BLOCKS = (16, 32, 64, 128, 256)
MEAN_BLOCKS = (64, 128, 256)
# A stored format names these only where they are in use, so that earlier releases can read all others.
_LATER_FIELDS = ("rotate", "center")


def _as_it_is(x: Any) -> Any:
    return x


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """How values are stored: `value = (element(code) - zero) * scale * gain + bias`, in float32 and in that order.

    element   "uint1" to "uint8", "int2" to "int8", "e2m1", "e4m3", "e5m2", or a sequence of 2, 4, 8 or 16 levels.
              "float16", "bfloat16" and "float32" are elements too, but take no scale.
    block     how many values share a scale: 16, 32, 64, 128, 256, "row", or None for a format without scales
    axis      whether a block runs along the "channel" axis (the last) or the "token" axis (the second to last)
    ragged    whether a row's last block may be short (8-bit elements only); along tokens it always may
    scale     the scale's type: "float32", "float16", "bfloat16", "e4m3", "e8m0", or "input" for the input's dtype
    bias      whether each block also has a bias, of the scale's type
    zero      the code that stands for 0, for unsigned elements. It may also be the middle of two codes, (2^b - 1) / 2.
    gain      a constant factor
    layout    "stream": a row's codes are a little-endian bit stream, and scales and biases lie in arrays of their own.
              "records": each block of 32 is its float16 scale, its bias, then its codes; with 4 bits, byte j holds
              elements j and j + 16.
    storage   the dtype of the codes array: "uint8", "int8" or "uint32"
    encode    a NumPy function from blocks `x` (float32, one block along the last axis) to `(elements, scale, bias)`,
              less those that the format lacks. qgen rounds the three to their types, saturating. If the function has
              a parameter `dtype`, it gets the input's, to pass to `round_to`.
    rounding  where elements that lie halfway go: to the "even" code or "away" from zero (integers and e2m1). In a
              table they go to the lower level.
    saturate  False lets an "e5m2" element overflow to infinity
    rotate    whether each row is stored after a fixed Hadamard rotation. Callers never see that; `encode` does.
    center    64, 128 or 256: each block of that many tokens stores its mean, and `encode` gets the rows less that mean.
              `scale` is then "relative": a byte for each token, under the largest scale of its block.

    Formats are equal when they are built alike; the name is only a label.
    """

    name: str = field(compare=False)
    element: Element
    block: int | str | None
    axis: str
    ragged: bool
    scale: str | None
    bias: bool
    zero: float
    gain: float
    layout: str
    storage: str
    rounding: str
    saturate: bool
    rotate: bool
    center: int | None
    encode: Callable[..., Any] = field(compare=False)
    encoder: Program
    _text: str = field(compare=False)

    @to_nearest()
    def __init__(
        self,
        *,
        element: str | Sequence[float] | Element,
        name: str | None = None,
        block: int | str | None = None,
        axis: str = "channel",
        ragged: bool = False,
        scale: str | None = None,
        bias: bool = False,
        zero: float = 0,
        gain: float = 1.0,
        layout: str = "stream",
        storage: str = "uint8",
        encode: Callable[..., Any] | None = None,
        rounding: str = "even",
        saturate: bool = True,
        rotate: bool = False,
        center: int | None = None,
    ) -> None:
        parsed = Element.parse(element)
        if name is not None and not isinstance(name, str):
            raise ArgumentTypeError(f"name is {name!r}; it must be a string")
        if not callable(encode) and (encode is not None or scale is not None):
            raise ArgumentTypeError(f"encode is {encode!r}; it must be a function that returns (elements, scale)")
        block = int(block) if isinstance(block, np.integer) else block
        center = int(center) if isinstance(center, np.integer) else center
        highest = 2**parsed.bits - 1 if parsed.kind == "unsigned" else 0
        is_midway = isinstance(zero, float | np.floating) and highest > 0 and zero == highest / 2
        validate.one_of("center", center, (*MEAN_BLOCKS, None))
        validate.one_of("block", block, (*BLOCKS, "row", None))
        validate.one_of("axis", axis, ("channel", "token"))
        validate.one_of("scale", scale, (*LARGEST, "input", "relative", None))
        validate.one_of("layout", layout, ("stream", "records"))
        validate.one_of("storage", storage, ("uint8", "int8", "uint32"))
        validate.one_of("rounding", rounding, ("even", "away"))
        self.__dict__.update(
            name=name or (parsed.name if block is None else f"{parsed.name}_{axis}_{block}"),
            element=parsed,
            block=block,
            axis=axis,
            ragged=validate.flag("ragged", ragged),
            scale=scale,
            bias=validate.flag("bias", bias),
            zero=float(zero) if is_midway else validate.integer("zero", zero, 0, highest),
            gain=float(np.float32(validate.real("gain", gain))),
            layout=layout,
            storage=storage,
            rounding=rounding,
            saturate=validate.flag("saturate", saturate),
            rotate=validate.flag("rotate", rotate),
            center=center,
            encode=encode or _as_it_is,
        )
        self._check_combination()
        outputs = ("elements", "scale", "bias")[: 1 + (scale is not None) + self.bias]
        self.__dict__["encoder"] = trace_encoder(self.encode, outputs)
        # A plain string, by which a tracing compiler can tell formats apart and pass one to an operator.
        self.__dict__["_text"] = json.dumps(self._to_data())

    def _check_combination(self) -> None:
        element, sized = self.element, isinstance(self.block, int)
        rules = {
            "`block` and `scale` go together": (self.block is None) == (self.scale is None),
            "16- and 32-bit elements take no scale, gain, storage or encode": not self.is_plain
            or (self.block, self.gain, self.storage, self.encode) == (None, 1, "uint8", _as_it_is),
            "a bias needs a 16- or 32-bit scale type": not self.bias or self.scale in (*FLOATS, "input"),
            "blocks along tokens need a size": self.axis == "channel" or sized,
            "`ragged` is for 8-bit elements in sized channel blocks": not self.ragged
            or (element.bits == 8 and sized and self.axis == "channel"),
            "`gain` must be positive": self.gain > 0,
            "records are whole channel blocks of 32, with 4- or 8-bit elements, a float16 scale and uint8 storage": (
                self.layout == "stream"
                or (
                    element.bits in (4, 8)
                    and (self.block, self.axis, self.ragged, self.scale, self.storage)
                    == (32, "channel", False, "float16", "uint8")
                )
            ),
            'rounding="away" is for integers and e2m1': self.rounding == "even"
            or (element.is_integer or element.name == "e2m1"),
            "saturate=False is for e5m2": self.saturate or element.name == "e5m2",
            "a `zero` between two codes is for at most 7 bits in a stream, with a scale and no bias": not self.zero % 1
            or (element.bits < 8 and self.layout == "stream" and self.scale is not None and not self.bias),
            "`rotate` is for a stream of whole channel blocks with scales": not self.rotate
            or (self.scale is not None and (self.axis, self.ragged, self.layout) == ("channel", False, "stream")),
            '`center` and scale="relative" go together': (self.center is None) == (self.scale != "relative"),
            '`center` needs rotate=True and block="row"': self.center is None or (self.rotate and self.block == "row"),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ArgumentError(f"format {self.name!r} cannot be built: {rule}")

    @property
    def is_plain(self) -> bool:
        """Whether this is float16, bfloat16 or float32, whose codes are the values."""
        return self.element.bits > 8

    @property
    def spans_tokens(self) -> bool:
        """Whether tokens share scales or means, so that the token axis must stay second to last."""
        return self.axis == "token" or self.center is not None

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, f.name) for f in fields(self) if f.compare))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Format({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Encoders are often closures, which do not pickle; their trace does.
        return _rebuild, (self._arguments(), self.encoder)

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, less `encode`, as plain data."""
        data = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("encode", "encoder", "_text")}
        data = {name: value for name, value in data.items() if value or name not in _LATER_FIELDS}
        return data | {"element": list(self.element.levels) or self.element.name}

    def _to_data(self) -> dict[str, Any]:
        return self._arguments() | {"encoder": {"nodes": self.encoder.nodes, "outputs": self.encoder.outputs}}

    @staticmethod
    def _from_trace(arguments: dict[str, Any], encoder: Program) -> "Format":
        is_identity = [node.op for node in encoder.nodes] == ["input"]
        return Format(**arguments, encode=None if is_identity else encoder_of(encoder))


def _rebuild(arguments: dict[str, Any], encoder: Program) -> Format:
    return Format._from_trace(arguments, encoder)
