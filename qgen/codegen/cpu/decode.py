"""The kernel for a few rows over many keys, and the weights kernel that is built on its scores."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from qgen.codegen.cpu.products import UNITS, may_round
from qgen.codegen.plan import Module
from qgen.codegen.signature import scalar
from qgen.codegen.variant import SERVED_QUERIES, Variant
from qgen.ir.layout import RowLayout
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target

TILE_ROWS = 16
_KEY_TILE_BYTES = 8192  # A tile of K or V and the one being prefetched then fit the first-level cache together.
_MOST_KEYS_IN_ONE_LIMB = 128  # The rounding of more weights than this usually adds up to too much for float16.
_QUAD_CHANNELS = {2: 64, 3: 32, 4: 32, 5: 16, 6: 16, 8: 16}  # Eight 16-bit words hold this many codes of each size.

_WEIGHT_FIELDS = (
    scalar("first_query", "int", "the first whose weights are wanted"),
    scalar("task_queries", "int"),
    scalar("is_summed", "int"),
)


class _Config(NamedTuple):
    """What cpu/decode_config.h says of one source of keys."""

    prefix: str  # of the names of its structs
    key_count: int
    products: dict[str, str]  # how each matrix product is computed


def _fits_words(layout: RowLayout) -> bool:
    """Whether cpu/words.h can read the codes: small integers that fill whole quads, in a row of 16 bytes or more."""
    element = layout.format.element
    is_small_integer = element.is_integer or element.name == "e2m1"
    quad = _QUAD_CHANNELS.get(layout.bits)
    return is_small_integer and quad is not None and layout.width % quad == 0 and layout.row_bytes >= 16


def in_words(variant: Variant, target: Target) -> tuple[bool, bool]:
    """For K and V."""
    scores, weights = may_round(variant, target)
    return scores and _fits_words(variant.k), weights and _fits_words(variant.v) and variant.v.token_block == 1


def _tile_lengths(k: RowLayout, v: RowLayout) -> list[int]:
    """The numbers of keys that a tile may have, the best first."""
    row_bytes = max(k.row_bytes, v.row_bytes)
    return sorted((32, 64, 128, 256), key=lambda keys: abs(max(keys, 64) * row_bytes - _KEY_TILE_BYTES) - keys)


@lru_cache(maxsize=1024)
def schedules(variant: Variant, target: Target, is_single: bool) -> tuple[Schedule, ...]:
    """`is_single` says that requests have one query. Here `rows` are those of a fragment."""
    rows = variant.spec.gqa if is_single else TILE_ROWS
    # A group pays for decoding about as much as for two of its rows.
    groups = sorted(range(1, target.vector_registers // 4 + 1), key=lambda n: -(-rows // n) * (n + 2))[:3]
    lengths = _tile_lengths(variant.k, variant.v)
    if variant.spec.dtype == "float16" and in_words(variant, target)[1]:
        # Most E2M1 elements are small beside the largest, so a tile adds less to the output for the same rounding.
        most = _MOST_KEYS_IN_ONE_LIMB // (2 if variant.v.format.element.name == "e2m1" else 1)
        lengths.sort(key=lambda keys: keys > most)
    return tuple(
        Schedule(kernel="decode", rows=group, keys=keys, stages=stages, method=method)
        for method in (("words", "float32") if any(in_words(variant, target)) else ("float32",))
        for stages in (1, 0)
        for group in groups
        for keys in lengths
    )


def _configs(variant: Variant, target: Target, schedule: Schedule, *roles: str) -> list[_Config]:
    """The schedule is that of a KVCache's pages. Its few unquantized tokens take their own default."""
    methods = ("Word" if fits and schedule.method == "words" else "Float" for fits in in_words(variant, target))
    configs = [_Config("", schedule.keys, dict(zip(roles, methods, strict=False)))]
    if cache := variant.cache:
        configs.append(
            _Config("Rows", _tile_lengths(cache.residual_k, cache.residual_v)[0], dict.fromkeys(roles, "Float"))
        )
    return configs


@lru_cache(maxsize=1024)
def module(variant: Variant, target: Target, schedule: Schedule) -> Module:
    configs = _configs(variant, target, schedule, "QK", "PV")
    whole = variant.module(
        "decode", "cpu/decode.cpp", target, *SERVED_QUERIES, schedule=schedule, configs=configs, tile_rows=TILE_ROWS
    )
    return replace(whole, units=UNITS)


@lru_cache(maxsize=1024)
def weights_module(variant: Variant, target: Target) -> Module:
    schedule = schedules(variant, target, False)[0]
    configs = _configs(variant, target, schedule, "QK")
    return variant.module(
        "weights", "cpu/weights.cpp", target, *_WEIGHT_FIELDS, schedule=schedule, configs=configs, tile_rows=TILE_ROWS
    )
