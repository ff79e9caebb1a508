"""Quantizing bfloat16 to each family of formats and back on the CPU, into given buffers.

Formats race the peers of the nearest width. The error is the round trip's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from benchmarking import Race, Report, add_plain_read, argument_parser, peers, to_numpy

import qgen
from qgen.ir.dtypes import NUMPY

# Each race's name, with the width of its peers' codes and its formats. A family's smallest blocks are its slowest.
RACES = {
    "fp8": (8, "fp8_e4m3 fp8_e5m2 fp8_block128 mxfp8"),
    "int8": (8, "int8 q8_0 affine8_g16 affine8_g64 affine8_t16 affine8_t64"),
    "4-bit": (4, "kvfp4 mxfp4 nvfp4 affine4_g16 affine4_g64 affine4_t16 affine4_t64 q4_0 q4_1"),
    "other-widths": (4, "affine2_g64 affine3_g16 affine3_g64 affine5_g64 affine6_g64 affine3_t64"),
    "rotated": (4, "rot2 rot3 rot4 rot5 rot6 rot4_m64"),
}
TOLERANCES = {2: 0.5, 3: 0.25, 4: 0.13, 5: 0.08, 6: 0.06, 8: 0.06}  # by bits
CHECKED_ROWS = 1024


@dataclass
class Conversion:
    x: np.ndarray
    race: str
    encodes: bool

    @property
    def bits(self) -> int:
        return RACES[self.race][0]

    def enter(
        self, race: Race, name: str, call: Callable[[], Any], values_of: Callable[[Any], Any], role: str, bits: int
    ) -> None:
        race.add(
            name, call, self.x[-CHECKED_ROWS:], TOLERANCES[bits], role=role,
            output=lambda result: to_numpy(values_of(result)).reshape(self.x.shape)[-CHECKED_ROWS:],
            nbytes=self.x.size * (16 + bits) // 8,
        )  # fmt: skip

    def enter_peer(self, race: Race, name: str, call: Callable[[], Any], values_of: Callable[[Any], Any]) -> None:
        self.enter(race, name, call, values_of, "peer", self.bits)


def race_of(work: Conversion, peer_names: list[str]) -> Race:
    race = Race(f"{list(work.x.shape)} {'to' if work.encodes else 'from'} {work.race}")
    tokens, heads, dim = work.x.shape
    out = np.empty_like(work.x)
    for format in map(qgen.formats.get, RACES[work.race][1].split()):
        shape = (heads, tokens, dim) if format.spans_tokens else work.x.shape  # Tokens are then the last axis but one.
        x, name, bits = work.x.reshape(shape), f"qgen {format.name}", format.element.bits
        packed = qgen.quantize(x, format)
        if work.encodes:
            work.enter(race, name, partial(qgen.quantize, x, format, out=packed), qgen.dequantize, "qgen", bits)
        else:
            work.enter(
                race, name, partial(qgen.dequantize, packed, "bfloat16", out.reshape(shape)), np.asarray, "qgen", bits
            )
    add_plain_read(race, work.x.size * (16 + work.bits) // 8)
    peers.enter(race, peer_names, "quantize", work)
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    peers.add_argument(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[262144, 64])
    parser.add_argument("--shape", choices=["1x576", "8x64"], nargs="+", default=["1x576", "8x64"], help="heads x dim")
    parser.add_argument("--races", choices=RACES, nargs="+", default=list(RACES))
    parser.add_argument("--directions", choices=["to", "from"], nargs="+", default=["to", "from"])
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report:
        for shape in arguments.shape:
            for tokens in arguments.tokens:
                values = np.random.default_rng(0).standard_normal((tokens, *map(int, shape.split("x"))), np.float32)
                x = values.astype(NUMPY["bfloat16"])
                for name, direction in product(arguments.races, arguments.directions):
                    report.add(race_of(Conversion(x, name, direction == "to"), arguments.peers).run(report.rounds))
