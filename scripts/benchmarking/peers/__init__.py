"""Other libraries, each in the fastest forms that we know of. A module has `attention`, and maybe `quantize`."""

import argparse
import importlib
import os
import sys
from typing import Any

from ..race import Race

NAMES = ("torch", "ggml", "onnxruntime", "openvino", "mlx", "jax")

# Two of them report their use over the network unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peers", nargs="*", choices=NAMES, default=NAMES, help="by default, all that are installed")


def enter(race: Race, names: list[str], work: str, *arguments: Any) -> None:
    for name in names:
        with race.optional(name):
            if function := getattr(importlib.import_module(f"{__name__}.{name}_peer"), work, None):
                function(race, *arguments)
