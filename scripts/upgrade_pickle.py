"""Rewrites a pickle from qgen 0.1 that holds a Kernel, so that this version loads it.

Unpickling runs code, so give it only files that you trust.
"""

import argparse
import pickle
import sys
from pathlib import Path
from typing import Any

import qgen
from qgen.store import write_atomically


class Record:
    """It stands for an object whose class has changed or gone, and keeps that object's fields."""


class Kernel(Record):
    def __reduce__(self) -> tuple[Any, ...]:
        return qgen.Kernel, (self.spec, self.target)


FORMER = {
    ("qgen.ops.kernel", "Kernel"): Kernel,
    ("qgen.ops.replay", "Replays"): Record,
    ("qgen.codegen.plan", "choose_default"): Record,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return FORMER.get((module, name)) or super().find_class(module, name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path, help="it must not exist yet")
    arguments = parser.parse_args()
    if arguments.new.exists():
        parser.error(f"{arguments.new} exists")
    try:
        with arguments.old.open("rb") as file:
            write_atomically(arguments.new, pickle.dumps(Unpickler(file).load()))
    except Exception as error:  # Unpickling a damaged file can raise anything.
        parser.exit(2, f"{arguments.old} cannot be upgraded: {type(error).__name__}: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
