"""The schedules that `qgen tune` has found, in one JSON file for each device. docs/tuning.md describes the file."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from qgen import store
from qgen.arrays.shapes import forget_shapes
from qgen.codegen.variant import Variant, variant_of
from qgen.errors import ArgumentError, FileError, QgenError
from qgen.files import write_atomically
from qgen.ir import spec_json, validate
from qgen.ir.options import FLAGS
from qgen.ir.schedule import CheckedSchedule, Schedule
from qgen.ir.spec import AttentionSpec
from qgen.runtime.backend import Backend

VERSION = 1


@dataclass(frozen=True)
class Tuning:
    spec: AttentionSpec
    schedule: Schedule
    seconds: float


def path_for(device: str) -> Path:
    return store.cache_dir() / "tunings" / f"{re.sub(r'[^a-z0-9]+', '-', device.lower()).strip('-')[:120]}.json"


@lru_cache(maxsize=1024)
def _core(variant: Variant) -> Variant:
    """Options hardly move the best schedule, so one tuning serves a variant with any of them."""
    options: dict[str, Any] = dict.fromkeys(FLAGS, False) | {"score_mod": None, "mask_mod": None, "params": ()}
    return variant_of(replace(variant.spec, out_dtype=None, v_in_k=False, **options))


def _parse(content: bytes, device: str) -> list[Tuning]:
    data = spec_json.parse(content, "it")
    if not isinstance(data, dict) or data.get("version") != VERSION:
        raise ArgumentError(f"it is not a tuning file of version {VERSION}")
    if data.get("device") != device:
        raise ArgumentError(f"it is for {data.get('device')!r}, not {device!r}")
    try:
        return [
            Tuning(
                variant_of(AttentionSpec.from_json(json.dumps(entry["spec"]))).spec,
                (CheckedSchedule if "digest" in entry["schedule"] else Schedule)(**entry["schedule"]),
                validate.real("seconds", entry["seconds"]),
            )
            for entry in data["tunings"]
        ]
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"an entry is malformed: {error!r}") from None


def load(device: str) -> list[Tuning] | None:
    """Oldest first. None, after a warning, if there is a file that cannot be used."""
    try:
        path = path_for(device)
    except FileError:  # There is no cache folder, and the store warns of that.
        return []
    try:
        return _parse(path.read_bytes(), device)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, QgenError) as error:
        warnings.warn(f"qgen passes over the tunings in {path}: {error}", RuntimeWarning, 2)
        return None


def save(device: str, tuning: Tuning, rivals: Sequence[Schedule]) -> Path:
    """Stores `tuning` in place of any of its `rivals`. A file that cannot be used is set aside, not overwritten."""
    return _replace(device, tuning.spec, rivals, [tuning])


def remove(device: str, spec: AttentionSpec, schedules: Sequence[Schedule]) -> None:
    if any(each in schedules for each in stored_for(device, spec)):
        _replace(device, spec, schedules, [])


def stored_for(device: str, spec: AttentionSpec) -> list[Schedule]:
    """What the file holds now for the variant, with any options."""
    return [each.schedule for each in load(device) or () if variant_of(each.spec) is _core(variant_of(spec))]


def _replace(device: str, spec: AttentionSpec, rivals: Sequence[Schedule], new: Sequence[Tuning]) -> Path:
    path, core = path_for(device), _core(variant_of(spec))
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    stored = load(device)
    if stored is None:
        spare = (path.with_suffix(f".unusable-{number}") for number in range(1, 10**6))
        path.rename(next(name for name in spare if not name.exists()))
    kept = [old for old in stored or () if variant_of(old.spec) is not core or old.schedule not in rivals]
    entries = [
        {"spec": json.loads(each.spec.to_json()), "schedule": asdict(each.schedule), "seconds": each.seconds}
        for each in (*kept, *(replace(tuning, spec=core.spec) for tuning in new))
    ]
    write_atomically(path, json.dumps({"version": VERSION, "device": device, "tunings": entries}, indent=1).encode())
    forget()
    return path


def forget() -> None:
    """Makes the next call read the files again."""
    _by_variant.cache_clear()
    forget_shapes()


@cache
def _by_variant(backend: Backend) -> dict[AttentionSpec, list[Schedule]]:
    schedules: dict[AttentionSpec, list[Schedule]] = {}
    for device in backend.tuned_as:
        for tuning in load(device) or ():
            tuned = tuning.schedule
            if tuned.is_wgmma and not isinstance(tuned, CheckedSchedule) and not backend.target.has_wgmma:
                warnings.warn(
                    f"a tuning in {path_for(device)} does not say which wgmma kernel was checked, so {backend.name!r} "
                    "passes over it; run `qgen tune` again, or delete the file",
                    RuntimeWarning,
                    2,
                )
            elif backend.heeds(tuned):
                # The plain schedule serves any options, but is legal only where wgmma kernels were asked for.
                both = [tuned, tuned.plain] if isinstance(tuned, CheckedSchedule) else [tuned]
                schedules.setdefault(tuning.spec, [])[:0] = both
    return schedules


def preferred(variant: Variant, backend: Backend) -> Sequence[Schedule]:
    """The variant's stored schedules, the newest first."""
    stored = _by_variant(backend)
    return stored.get(_core(variant).spec, ()) if stored else ()
