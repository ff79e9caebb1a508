"""The stored form of a policy, or of one for each layer, which docs/models.md specifies."""

from typing import Any

from qgen.errors import ArgumentError
from qgen.ir import spec_json

VERSION = 1
FIELDS = ("k", "v", "keep_first", "keep_recent")


def dumps(fields: dict[str, Any]) -> str:
    return spec_json.dumps(fields, VERSION)


def loads(text: str | bytes) -> dict[str, Any] | list[Any]:
    """One policy's data, or a list with each layer's."""
    data = spec_json.versioned(text, "the policy", VERSION)
    spec_json.check_keys(data, "the policy", (*FIELDS, "layers"))
    if "layers" not in data:
        return data
    layers = data.pop("layers")
    if data:
        raise ArgumentError(f"the policy has {next(iter(data))!r} beside 'layers'; it belongs in each layer's entry")
    if not isinstance(layers, list) or not layers:
        raise ArgumentError("the policy's 'layers' must be a list with an entry for each layer")
    return layers


def arguments_of(data: Any) -> dict[str, Any]:
    """What KVPolicy takes, from one policy's data."""
    spec_json.check_keys(data, "the policy", FIELDS)
    if "k" not in data:
        raise ArgumentError("the policy has no 'k'")
    return spec_json.with_formats(data, "the policy", ("k", "v"))
