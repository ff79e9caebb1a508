"""The stored form of a spec: a JSON object of its fields, with a version."""

import json
from collections.abc import Collection
from typing import Any

from qgen.errors import ArgumentError, QgenError
from qgen.ir import validate
from qgen.ir.expr import Node, Program
from qgen.ir.format import Format

VERSION = 1


def dumps(fields: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **fields}, indent=2, default=Format._to_data)


def loads(text: str | bytes, known: Collection[str]) -> dict[str, Any]:
    """The spec's fields. Any but `head_dim` may be left out, and a file without a version is version 1."""
    data = parse(text, "the spec")
    if not isinstance(data, dict):
        raise ArgumentError(f"the spec is a JSON {type(data).__name__}; it must be an object")
    version = data.pop("version", VERSION)
    if version != VERSION:
        raise ArgumentError(f"the spec has version {version!r}; this qgen reads version {VERSION}, so upgrade qgen")
    for key in data:
        if key not in known:
            raise ArgumentError(f"the spec has an unknown key {key!r}; the nearest are {validate.nearest(key, known)}")
    if "head_dim" not in data:
        raise ArgumentError("the spec has no 'head_dim'")
    for key in ("k_format", "v_format"):
        if isinstance(data.get(key), dict):
            data[key] = _format_from_data(key, data[key])
    return data


def parse(text: str | bytes, what: str) -> Any:
    """JSON as editors save it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark. A key may not repeat."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for key, value in pairs:
            if key in data:
                raise ValueError(f"the key {key!r} is given twice")
            data[key] = value
        return data

    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=unique)
    except (ValueError, TypeError, RecursionError) as error:
        raise ArgumentError(f"{what} is not valid JSON: {error}") from None


def format_from_text(text: str) -> Format:
    return _format_from_data("format", json.loads(text))


def _format_from_data(key: str, data: dict[str, Any]) -> Format:
    try:
        encoder = data.pop("encoder")
        nodes = tuple(Node(op, dtype, tuple(args), attr) for op, dtype, args, attr in encoder["nodes"])
        return Format._from_trace(data, Program(nodes, tuple(encoder["outputs"])))
    except (QgenError, LookupError, TypeError, ValueError, AssertionError) as error:
        raise ArgumentError(f"the spec's {key} is not a format that qgen wrote: {error!r}") from None
