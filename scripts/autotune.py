"""Tunes each variant that a JSON file lists, as `qgen tune` does one. scripts/variants.json is an example."""

import argparse
import json
import sys
from pathlib import Path

from qgen import AttentionSpec, QgenError
from qgen.cli import tune
from qgen.cli.output import print_json
from qgen.cli.variant import VariantFlags
from qgen.errors import ArgumentError
from qgen.ir import spec_json, validate
from qgen.ir.options import FLAGS
from qgen.runtime.backend import Backend
from qgen.runtime.select import backend_named
from qgen.tuning.search import Search
from qgen.tuning.workload import Workload

OPTIONS = {"causal": True, "window": 1024, "softcap": 50.0}


def read_workload(entry: object, backend: Backend) -> Workload:
    """An entry is a spec's JSON, with an optional "phase" and "tokens"."""
    if not isinstance(entry, dict):
        raise ArgumentError("it must be an object")
    phase, tokens = entry.pop("phase", "decode"), entry.pop("tokens", None)
    spec = AttentionSpec.from_json(json.dumps(entry))
    if other := [flag for flag in FLAGS if getattr(spec, flag) and flag not in OPTIONS]:
        raise ArgumentError(f"leave out {other[0]!r}: a tuning serves its variant with any options")
    options = {name: value for name, value in OPTIONS.items() if getattr(spec, name)}
    tokens = None if tokens is None else validate.integer("tokens", tokens, 1, 2**30)
    return Workload.typical(spec, backend, phase, options, tokens)


def read_searches(file: Path, backend: Backend) -> list[Search]:
    entries = spec_json.parse(file.read_bytes(), str(file))
    if not isinstance(entries, list) or not entries:
        raise ArgumentError(f"{file} must hold a list of one or more variants")
    searches = []
    for number, entry in enumerate(entries, 1):
        try:
            searches.append(Search(read_workload(entry, backend)))
        except QgenError as error:
            raise ArgumentError(f"variant {number} of {file}: {error}") from None
    return searches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--target", help="as for `qgen tune`; by default the GPU, else the CPU")
    parser.add_argument("--budget", type=float, default=120, help="seconds for each variant (default: 120)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    arguments = parser.parse_args()
    summaries, is_finished, has_failed = [], True, False
    try:
        backend = backend_named(VariantFlags(target=arguments.target).backend_name(prefers_gpu=True))
        searches = read_searches(arguments.file, backend)
        while searches and is_finished:
            search = searches.pop(0)  # so that its arrays are freed
            is_finished = tune.run_search(search, arguments.budget)
            has_failed |= is_finished and not tune.has_succeeded(search)
            summaries.append(tune.summary(search))
            if not arguments.json:
                tune.print_search(search)
                print()
    except (QgenError, OSError) as error:
        parser.exit(2, f"{error}\n")
    if arguments.json:
        print_json(summaries)
    return int(has_failed) if is_finished else tune.INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
