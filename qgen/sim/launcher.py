"""Checks a launch, lays out its memory and runs its blocks in batches."""

from collections.abc import Sequence
from math import prod

import numpy as np

from qgen.errors import SimulationError
from qgen.sim.counters import Counters, Line, Traffic
from qgen.sim.loader import load
from qgen.sim.machine import Dim3, Launch, Machine, coordinates
from qgen.sim.memory import Buffer, GlobalMemory, round_up
from qgen.sim.races import Ordering
from qgen.sim.syntax import DTYPES, WARP, Array, Entry, Variable, literal

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_STATIC_SHARED = 48 * 1024
_MAX_PARAM_BYTES = 32764
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
# A batch is wide enough to hide the cost of a NumPy call, and small enough to stay in cache.
_BATCH_LANES = 8192
_BATCH_BYTES = 4 << 20


def launch(
    ptx: str,
    name: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[object],
    shared_mem: int = 0,
    *,
    memory: Sequence[Array] = (),
    count: bool = False,
) -> Counters | None:
    """Run the kernel `name` of `ptx` on the CPU. Anything illegal raises a SimulationError.

    In `args`, a NumPy array is a pointer and is updated in place. A Python scalar takes the parameter's type, and a
    NumPy scalar must match it. `bytes` or a structured scalar is a struct. Device addresses are host addresses;
    `memory` lists further arrays that the kernel may reach by address. `shared_mem` is the dynamic shared memory in
    bytes. With `count`, returns what the launch did.
    """
    if not isinstance(ptx, str) or not isinstance(name, str):
        raise SimulationError(f"ptx and name must be str, not {type(ptx).__name__} and {type(name).__name__}")
    kernel = load(ptx, name)
    entry = kernel.entry
    grid3, block3 = _dim3("grid", grid, _MAX_GRID), _dim3("block", block, _MAX_BLOCK)
    _check_block(entry, block3)
    addresses: dict[Variable, int] = {}
    shared_bytes = _lay_out_shared(entry, shared_mem, addresses)
    local_bytes = _lay_out([variable for variable in entry.variables if variable.space == "local"], addresses)

    counters = Counters()
    buffers = _user_buffers(args, memory, counters)
    params = _params(entry, args)
    tables = {variable: _initial(variable) for variable in entry.variables if variable.space in ("const", "global")}
    for variable, data in (params | tables).items():
        data.flags.writeable = variable.space == "global"
        buffers.append(Buffer(f"the {variable.space} variable {variable.name}", data))
        addresses[variable] = data.ctypes.data

    ordering = Ordering(lambda b, t: f"block {coordinates(b, grid3)}, thread {coordinates(t, block3)}")
    global_memory = GlobalMemory(buffers, ordering, counters.traffic)
    sizes = (int(shared_mem), shared_bytes, local_bytes)
    state = Launch(
        kernel, grid3, block3, addresses, params, *sizes, global_memory, ordering, counters if count else None
    )
    if count:
        state.lines = {each: Line(each.line, " ".join(each.text.split()), each.opcode) for each in entry.instructions}
        counters.lines = list(state.lines.values())

    width, blocks = round_up(prod(block3), WARP), prod(grid3)
    batch = max(1, min(_BATCH_LANES // width, _BATCH_BYTES // (1 + shared_bytes + width * local_bytes)))
    with np.errstate(all="ignore"):
        for first in range(0, blocks, batch):
            Machine(state, first, min(batch, blocks - first)).run()
    return state.counters


def _is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _dim3(what: str, value: int | Sequence[int], limits: Dim3) -> Dim3:
    sizes = tuple(value) if isinstance(value, Sequence) else (value,)
    if not 1 <= len(sizes) <= 3 or not all(map(_is_int, sizes)):
        raise SimulationError(f"{what} must be an int or up to three ints, not {value!r}")
    sizes = (*map(int, sizes), 1, 1)[:3]
    if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
        raise SimulationError(f"launch limit: {what} {sizes} must lie between (1, 1, 1) and {limits}")
    return sizes


def _check_block(entry: Entry, block: Dim3) -> None:
    most = min(_MAX_THREADS, prod(entry.limits.get("maxntid", (_MAX_THREADS,))))
    if prod(block) > most:
        raise SimulationError(f"launch limit: {entry.name} allows {most} threads in a block, not {prod(block)}")
    if "reqntid" in entry.limits and block != (required := (*entry.limits["reqntid"], 1, 1)[:3]):
        raise SimulationError(f"launch limit: {entry.name} requires a block of {required}, not {block}")


def _lay_out(variables: list[Variable], addresses: dict[Variable, int]) -> int:
    end = 0
    for variable in variables:
        addresses[variable] = round_up(end, variable.align)
        end = addresses[variable] + variable.size
    return end


def _lay_out_shared(entry: Entry, dynamic: int, addresses: dict[Variable, int]) -> int:
    if not _is_int(dynamic) or dynamic < 0:
        raise SimulationError(f"shared_mem must be a number of bytes, not {dynamic!r}")
    shared = [variable for variable in entry.variables if variable.space == "shared"]
    static = _lay_out([variable for variable in shared if variable.size], addresses)
    if static > _MAX_STATIC_SHARED:
        raise SimulationError(f"launch limit: {static} bytes of static shared memory exceed {_MAX_STATIC_SHARED}")
    extern = [variable for variable in shared if not variable.size]
    start = round_up(static, max((variable.align for variable in extern), default=1))
    addresses.update(dict.fromkeys(extern, start))
    total, limit = start + int(dynamic), _SHARED_KIB.get(entry.capability, 48) * 1024
    if total > limit:
        raise SimulationError(f"launch limit: {total} bytes of shared memory exceed sm_{entry.capability}'s {limit}")
    return total


def _user_buffers(args: Sequence[object], memory: Sequence[Array], counters: Counters) -> list[Buffer]:
    for what, given in (("args", args), ("memory", memory)):
        if not isinstance(given, list | tuple):
            raise SimulationError(f"{what} must be a list or a tuple, not {type(given).__name__}")
    buffers = []
    for index, arg in enumerate(args):
        if isinstance(arg, np.ndarray):
            counters.args[index] = Traffic()
            buffers.append(Buffer(f"args[{index}]", arg, counters.args[index]))
    for index, array in enumerate(memory):
        if not isinstance(array, np.ndarray):
            raise SimulationError(f"memory[{index}] must be a NumPy array, not {type(array).__name__}")
        counters.memory.append(Traffic())
        buffers.append(Buffer(f"memory[{index}]", array, counters.memory[index]))
    for buffer in buffers:
        if buffer.array.dtype.hasobject:
            raise SimulationError(f"{buffer.name} holds Python objects, which a kernel cannot use")
    return buffers


def _allocate(variable: Variable, content: bytes) -> Array:
    align = max(variable.align, 16)
    room = np.zeros(variable.size + align, np.uint8)
    data = room[-room.ctypes.data % align :][: variable.size]
    data[: len(content)] = np.frombuffer(content, np.uint8)
    return data


def _initial(variable: Variable) -> Array:
    try:
        return _allocate(
            variable, b"".join(literal(text, DTYPES[variable.type]).tobytes() for text in variable.initial)
        )
    except ValueError:
        raise SimulationError(f"the initialiser of {variable.name} is not a list of numbers that fits it") from None


def _params(entry: Entry, args: Sequence[object]) -> dict[Variable, Array]:
    if len(args) != len(entry.params):
        raise SimulationError(f"{entry.name} takes {len(entry.params)} arguments, not {len(args)}")
    if (size := _lay_out(entry.params, {})) > _MAX_PARAM_BYTES:
        raise SimulationError(f"launch limit: {size} bytes of parameters exceed {_MAX_PARAM_BYTES}")
    params = {}
    for index, (param, arg) in enumerate(zip(entry.params, args, strict=True)):
        content = _encode(param, arg)
        if content is None or len(content) != param.size:
            declared = f"a struct of {param.size} bytes" if param.is_array else f".{param.type}"
            given = repr(arg) if isinstance(arg, int | float) else type(arg).__name__
            given += "" if content is None else f" ({len(content)} bytes)"
            raise SimulationError(f"argument {index} of {entry.name} is {declared}, which {given} does not fit")
        params[param] = _allocate(param, content)
    return params


def _encode(param: Variable, arg: object) -> bytes | None:
    """PTX declares signed integers as .u, and newer compilers declare floats as .b, so those kinds take either."""
    kind = "struct" if param.is_array else param.type[0]
    if isinstance(arg, np.ndarray):
        return arg.ctypes.data.to_bytes(8, "little") if kind != "f" else None
    if isinstance(arg, bytes | np.void):
        return (arg if isinstance(arg, bytes) else arg.tobytes()) if kind == "struct" else None
    if isinstance(arg, np.generic):
        fits = kind in ("b", "struct") or (kind == "f") == (arg.dtype.kind not in "iub")
        return arg.tobytes() if fits else None
    if isinstance(arg, int) and kind in ("u", "s", "b"):
        bits = 8 * param.size
        fits = -(2 ** (bits - 1)) <= arg < 2 ** (bits - (kind == "s"))
        return (arg % 2**bits).to_bytes(param.size, "little") if fits else None
    if isinstance(arg, int | float) and kind in ("f", "b") and param.size > 1:
        try:
            with np.errstate(over="raise"):
                return np.array(float(arg)).astype(f"f{param.size}").tobytes()
        except (FloatingPointError, OverflowError):
            return None
    return None
