"""The stored form of a spec: a JSON object of its fields, with a version. A policy's is made of the same parts."""

import json
from collections.abc import Collection
from typing import Any

from qgen.errors import ArgumentError, QgenError
from qgen.ir import validate
from qgen.ir.expr import Node, Program
from qgen.ir.format import Format

VERSION = 1


def dumps(fields: dict[str, Any], version: int = VERSION) -> str:
    return json.dumps({"version": version, **fields}, indent=2, default=Format._to_data)


def loads(text: str | bytes, known: Collection[str]) -> dict[str, Any]:
    """The spec's fields. Any but `head_dim` may be left out."""
    data = versioned(text, "the spec", VERSION)
    check_keys(data, "the spec", known)
    if "head_dim" not in data:
        raise ArgumentError("the spec has no 'head_dim'")
    return with_formats(data, "the spec", ("k_format", "v_format"))


def versioned(text: str | bytes, what: str, readable: int) -> dict[str, Any]:
    """A JSON object, less its version. One without a version is version 1."""
    data = _object(parse(text, what), what)
    version = data.pop("version", 1)
    if version != readable:
        advice = ", so upgrade qgen" if isinstance(version, int | float) and version > readable else ""
        raise ArgumentError(f"{what} has version {version!r}; this qgen reads version {readable}{advice}")
    return data


def check_keys(data: Any, what: str, known: Collection[str]) -> None:
    for key in _object(data, what):
        if key not in known:
            raise ArgumentError(f"{what} has an unknown key {key!r}; the nearest are {validate.nearest(key, known)}")


def with_formats(data: dict[str, Any], what: str, keys: Collection[str]) -> dict[str, Any]:
    """`data`, with a Format for each of those keys that spells one out."""
    spelt_out = [key for key in keys if isinstance(data.get(key), dict)]
    return data | {key: _format_from_data(f"{what}'s {key}", data[key]) for key in spelt_out}


def _object(data: Any, what: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise ArgumentError(f"{what} is a JSON {type(data).__name__}; it must be an object")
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
    return _format_from_data("the text", json.loads(text))


def _format_from_data(what: str, data: dict[str, Any]) -> Format:
    try:
        encoder = data.pop("encoder")
        nodes = tuple(Node(op, dtype, tuple(args), attr) for op, dtype, args, attr in encoder["nodes"])
        return Format._from_trace(data, Program(nodes, tuple(encoder["outputs"])))
    except (QgenError, LookupError, TypeError, ValueError, AssertionError) as error:
        raise ArgumentError(f"{what} is not a format that qgen wrote: {error!r}") from None
