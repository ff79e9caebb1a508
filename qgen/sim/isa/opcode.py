"""From an opcode to its meaning. A decoder takes the modifiers that it knows; one left over is an error."""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from qgen.sim.machine import Step
from qgen.sim.syntax import DTYPES, Instruction, Unsupported

Builder: TypeAlias = Callable[[Instruction], Step]


class Opcode:
    def __init__(self, text: str) -> None:
        self.name, *words = text.split(".")
        self.types = [word for word in words if word in DTYPES]
        self.modifiers = [word for word in words if word not in DTYPES]

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise Unsupported("it needs one known type")
        return self.types[0]

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is one of `choices`, or "" if none is."""
        found = next((word for word in self.modifiers if word in choices), "")
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise Unsupported(f"the simulator runs it only with .{' or .'.join(choices)}")

    def ignore(self, *words: str) -> None:
        self.modifiers = [word for word in self.modifiers if word not in words]


Decoder: TypeAlias = Callable[[Opcode], Builder]
_DECODERS: dict[tuple[str, str], Decoder] = {}


def instruction(*names: str, on: str = "any") -> Callable[[Decoder], Decoder]:
    """Register the decoder of these mnemonics, `on` "integer" types, on "float" types or on any."""

    def register(decoder: Decoder) -> Decoder:
        _DECODERS.update({(name, on): decoder for name in names})
        return decoder

    return register


def is_float(type_name: str) -> bool:
    return type_name.startswith(("f", "bf", "tf", "e", "ue"))


@cache
def decode(text: str) -> Builder:
    opcode = Opcode(text)
    family = "float" if any(map(is_float, opcode.types)) else "integer"
    decoder = _DECODERS.get((opcode.name, family)) or _DECODERS.get((opcode.name, "any"))
    if decoder is None:
        raise Unsupported(f"the simulator has no {opcode.name}")
    builder = decoder(opcode)
    if opcode.modifiers:
        raise Unsupported(f"the simulator has no .{opcode.modifiers[0]} for it")
    return builder
