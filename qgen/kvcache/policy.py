"""What a cache quantizes, and how."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, names
from qgen.ir import validate
from qgen.ir.format import Format
from qgen.kvcache import policy_json

# K, V, and the first and the recent tokens that stay unquantized.
PRESETS = {
    "8bit": ("affine8_g64", "affine8_g64", 0, 0),
    "k8v4": ("affine8_g64", "affine4_g64", 0, 0),
    "4bit": ("affine4_t64", "affine4_g64", 4, 128),
    "2bit": ("affine2_t32", "affine2_g64", 4, 128),
    "4bit-rot": ("rot4_m64", "rot4", 4, 128),
    "3bit-rot": ("rot3_m64", "rot3", 4, 128),
    "2bit-rot": ("rot2_m64", "rot2", 4, 128),
}
# V in the first 40% of a model's layers, where its errors cost least.
_EARLY_V = {"3bit-rot": "rot2"}


@dataclass(frozen=True)
class KVPolicy:
    """The formats of K and of V (by default K's), and how many of the first and the newest tokens stay unquantized."""

    k: str | Format
    v: str | Format = None  # type: ignore[assignment]
    keep_first: int = 0
    keep_recent: int = 0

    def __post_init__(self) -> None:
        settled = self.__dict__
        settled["v"] = self.k if self.v is None else self.v
        for name in ("k", "v"):
            if isinstance(settled[name], str) and settled[name] in PRESETS:
                raise ArgumentError(f"{name} is {settled[name]!r}, a preset; pass that name in place of a KVPolicy")
            get(settled[name])
        for name in ("keep_first", "keep_recent"):
            settled[name] = validate.integer(name, settled[name], 0, 2**30)

    def to_json(self) -> str:
        return policy_json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "KVPolicy":
        data = policy_json.loads(text)
        if isinstance(data, list):
            raise ArgumentError("the JSON has a policy for each layer; read it with KVPolicy.layers_from_json")
        return cls(**policy_json.arguments_of(data))

    @staticmethod
    def layers_to_json(policies: Sequence["LayerPolicy"]) -> str:
        """One file for a list with a KVPolicy, a preset's name or a format for each layer."""
        if not isinstance(policies, list | tuple) or not policies:
            raise ArgumentError(f"policies is {policies!r}; it must be a list with a policy for each layer")
        entries = [KVPolicy(each) if isinstance(each, Format) else each for each in _each_layer(checked, policies)]
        return policy_json.dumps({"layers": [each if isinstance(each, str) else vars(each) for each in entries]})

    @staticmethod
    def layers_from_json(text: str | bytes) -> list["LayerPolicy"]:
        policies = read_json(text)
        if not isinstance(policies, list):
            raise ArgumentError("the JSON has one policy for all layers; read it with KVPolicy.from_json")
        return policies


LayerPolicy = KVPolicy | Format | str
ModelPolicy = LayerPolicy | Sequence[LayerPolicy] | Callable[[int, int], LayerPolicy]


def read_json(text: str | bytes) -> KVPolicy | list[LayerPolicy]:
    """Reads a file with one policy, or with one for each layer."""

    def entry(data: Any) -> LayerPolicy:
        return checked(data) if isinstance(data, str) else KVPolicy(**policy_json.arguments_of(data))

    data = policy_json.loads(text)
    return _each_layer(entry, data) if isinstance(data, list) else KVPolicy(**policy_json.arguments_of(data))


def checked(policy: Any) -> LayerPolicy:
    if not isinstance(policy, LayerPolicy):
        raise ArgumentTypeError(f"policy is {policy!r}; it must be a KVPolicy, a preset's name or a format")
    if isinstance(policy, str) and policy not in PRESETS and policy not in names():
        raise ArgumentError(
            f"policy {policy!r} is unknown; it must be {', '.join(PRESETS)} or a format, of which the nearest are "
            + validate.nearest(policy, names())
        )
    return policy


def policy_for(policy: LayerPolicy, head_dim: int, v_head_dim: int) -> KVPolicy:
    """From a preset's name or a format. A preset takes the largest group that divides the head size."""
    if isinstance(policy := checked(policy), KVPolicy):
        return policy
    if isinstance(policy, Format) or policy not in PRESETS:
        return KVPolicy(policy)
    k, v, keep_first, keep_recent = PRESETS[policy]
    k, v = (
        name.replace("_g64", f"_g{next((group for group in (64, 32) if width % group == 0), 16)}")
        for name, width in ((k, head_dim), (v, v_head_dim))
    )
    return KVPolicy(k, v, keep_first, keep_recent)


def layer_policies(policy: ModelPolicy, layers: int) -> list[LayerPolicy]:
    """Each layer's policy, from one for all, a list, or a function of `(layer, layers)`."""
    if callable(policy):
        try:
            inspect.signature(policy).bind(0, layers)
        except TypeError as error:
            raise ArgumentTypeError(f"policy is a function, so it must take (layer, layers): {error}") from None
        policy = [policy(layer, layers) for layer in range(layers)]
    elif isinstance(policy, LayerPolicy):
        policy = [checked(policy)] * layers
    elif not isinstance(policy, list | tuple):
        raise ArgumentTypeError(
            f"policy is {policy!r}; it must be a KVPolicy, a preset's name, a format, a list with one of those for "
            "each layer, or a function of (layer, layers)"
        )
    if len(policy) != layers:
        raise ArgumentError(f"there are policies for {len(policy)} layers, and the model has {layers}")
    return [
        replace(KVPolicy(*PRESETS[each]), v=_EARLY_V[each])
        if isinstance(each, str) and each in _EARLY_V and 5 * layer < 2 * layers
        else each
        for layer, each in enumerate(_each_layer(checked, policy))
    ]


def _each_layer(convert: Callable[[Any], LayerPolicy], entries: Sequence[Any]) -> list[LayerPolicy]:
    policies = []
    for layer, entry in enumerate(entries):
        with naming(f"layer {layer}"):
            policies.append(convert(entry))
    return policies


@contextlib.contextmanager
def naming(which: str) -> Iterator[None]:
    """Says which of several policies a mistake is in."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{which}: {error}") from None
