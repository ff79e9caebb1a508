"""The launch that finds which keys the masks hide from each tile of rows: see cuda/tile_map.h."""

from dataclasses import replace

from qgen.codegen.cuda import limits
from qgen.codegen.cuda.limits import WARP_SIZE, ceil_div
from qgen.codegen.plan import Launch, Plan
from qgen.codegen.signature import Field, scalar
from qgen.codegen.variant import Problem, Variant
from qgen.ir.spec import AttentionSpec
from qgen.ir.stages import reads

_FIELDS = (
    scalar("map_offset", "int64", "The tile maps begin at this byte of the workspace."),
    scalar("maps", "int", "Tiles of rows have this many numbers."),
    scalar("request_maps", "int", "Each request has this many of them; with 0, its rows of q decide."),
    scalar("maps_by_head", "int", "Otherwise the masks are the same for all heads."),
    scalar("map_run", "int", "A block writes this many maps."),
)
_MIN_RUNS, _MAX_RUN = 8, 16


def has_maps(spec: AttentionSpec) -> bool:
    """Lists already say which keys to read, and a map would cost a pass over all the others."""
    return (spec.mask or spec.mask_program is not None) and not spec.key_blocks


def mod_reads_head(spec: AttentionSpec) -> bool:
    return spec.mask_program is not None and reads(spec.mask_program, "h")


def fields(variant: Variant) -> tuple[Field, ...]:
    return _FIELDS if has_maps(variant.spec) else ()


def context(variant: Variant) -> dict[str, object]:
    """What cuda/attention.h is rendered with."""
    return {"limits": limits, "has_maps": has_maps(variant.spec), "mod_reads_head": mod_reads_head(variant.spec)}


def with_maps(variant: Variant, problem: Problem, plan: Plan, maps: int, request_maps: int) -> Plan:
    """`plan`, whose launches share a module and its tiles of rows, after the launch that maps those tiles."""
    if not has_maps(variant.spec) or not plan.launches:
        return plan
    by_head = problem.mask_has_heads or mod_reads_head(variant.spec)
    heads, run = problem.kv_heads if by_head else 1, min(max(maps // _MIN_RUNS, 1), _MAX_RUN)
    offset = max(plan.workspace_bytes + -plan.workspace_bytes % 16, limits.WORKSPACE_HEADER_BYTES)
    scalars = {"map_offset": offset, "maps": maps, "request_maps": request_maps, "maps_by_head": by_head}
    launches = [replace(each, scalars={**each.scalars, **scalars, "map_run": run}) for each in plan.launches]
    # The first granule may begin a little before the first key.
    granules = min(ceil_div(problem.kv_len + limits.CACHE_GRANULE_ALIGN, limits.GRANULE_KEYS), 32 * WARP_SIZE)
    grid = max(ceil_div(maps, run) * heads, 1), ceil_div(granules, limits.MAP_THREADS), 1
    mapping = Launch(launches[0].module, "map_tiles", grid, limits.MAP_THREADS, 0, launches[0].scalars, prepares=True)
    return Plan((mapping, *launches), offset + maps * heads * limits.MAP_BYTES)
