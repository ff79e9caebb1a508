"""Quantizing bfloat16 to 8 and 4 bits and back on the CPU, into given buffers. The error is the round trip's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from benchmarking import Race, Report, add_plain_read, argument_parser, peers, to_numpy

import qgen
from qgen.ir.dtypes import NUMPY

FORMATS = {
    8: ("fp8_e4m3", "fp8_e5m2", "fp8_block128", "mxfp8"),
    4: ("kvfp4", "mxfp4", "nvfp4", "affine4_g64", "q4_0", "q4_1"),
}
CHECKED_ROWS = 1024


@dataclass
class Conversion:
    x: np.ndarray
    bits: int
    encodes: bool

    def enter(self, race: Race, name: str, call: Callable[[], Any], values_of: Callable[[Any], Any], role: str) -> None:
        race.add(
            name, call, self.x[-CHECKED_ROWS:], {8: 0.06, 4: 0.13}[self.bits], role=role,
            output=lambda result: to_numpy(values_of(result)).reshape(self.x.shape)[-CHECKED_ROWS:],
            nbytes=self.x.size * (16 + self.bits) // 8,
        )  # fmt: skip

    def enter_peer(self, race: Race, name: str, call: Callable[[], Any], values_of: Callable[[Any], Any]) -> None:
        self.enter(race, name, call, values_of, "peer")


def race_of(work: Conversion, peer_names: list[str]) -> Race:
    race = Race(f"{list(work.x.shape)} {'to' if work.encodes else 'from'} {work.bits} bits")
    out = np.empty_like(work.x)
    for format in FORMATS[work.bits]:
        packed = qgen.quantize(work.x, format)
        if work.encodes:
            work.enter(
                race, f"qgen {format}", partial(qgen.quantize, work.x, format, out=packed), qgen.dequantize, "qgen"
            )
        else:
            work.enter(race, f"qgen {format}", partial(qgen.dequantize, packed, "bfloat16", out), np.asarray, "qgen")
    add_plain_read(race, work.x.size * (16 + work.bits) // 8)
    peers.enter(race, peer_names, "quantize", work)
    return race


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    peers.add_argument(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[262144, 64])
    parser.add_argument("--shape", choices=["1x576", "8x64"], nargs="+", default=["1x576", "8x64"], help="heads x dim")
    arguments = parser.parse_args()
    with Report.from_arguments(arguments) as report:
        for shape in arguments.shape:
            for tokens in arguments.tokens:
                values = np.random.default_rng(0).standard_normal((tokens, *map(int, shape.split("x"))), np.float32)
                x = values.astype(NUMPY["bfloat16"])
                for bits, encodes in ((8, True), (8, False), (4, True), (4, False)):
                    report.add(race_of(Conversion(x, bits, encodes), arguments.peers).run(report.rounds))
