"""What a cache quantizes, and how."""

from dataclasses import dataclass

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.formats.catalogue import get, names
from qgen.ir import validate
from qgen.ir.format import Format

# K, V, and the first and the recent tokens that stay unquantized.
PRESETS = {
    "8bit": ("affine8_g64", "affine8_g64", 0, 0),
    "k8v4": ("affine8_g64", "affine4_g64", 0, 0),
    "4bit": ("affine4_t64", "affine4_g64", 4, 128),
    "2bit": ("affine2_t32", "affine2_g64", 4, 128),
}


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


def policy_for(policy: KVPolicy | Format | str, head_dim: int, v_head_dim: int) -> KVPolicy:
    """From a preset's name or a format. A preset takes the largest group that divides the head size."""
    if isinstance(policy, KVPolicy):
        return policy
    if not isinstance(policy, str | Format):
        raise ArgumentTypeError(f"policy is {policy!r}; it must be a KVPolicy, a preset's name or a format")
    if isinstance(policy, Format) or policy in names():
        return KVPolicy(policy)
    if policy not in PRESETS:
        raise ArgumentError(
            f"policy {policy!r} is unknown; it must be {', '.join(PRESETS)} or a format, of which the nearest are "
            + validate.nearest(policy, names())
        )
    k, v, keep_first, keep_recent = PRESETS[policy]
    k, v = (
        name.replace("_g64", f"_g{next((group for group in (64, 32) if width % group == 0), 16)}")
        for name, width in ((k, head_dim), (v, v_head_dim))
    )
    return KVPolicy(k, v, keep_first, keep_recent)
