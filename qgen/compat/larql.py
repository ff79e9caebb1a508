"""larql's attention over rows of all heads."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.errors import ArgumentError
from qgen.ir import validate
from qgen.ops.attention import attention


def gqa_attention(
    q: Any, k: Any, v: Any, num_q: int, head_dim: int, reps: int, scale: float, seq_len: int, backend: str | None = None
) -> Any:
    """Causal attention of q [seq_len, num_q * head_dim] over k and v [seq_len, num_q / reps * head_dim]."""
    return gqa_attention_with_weights(q, k, v, num_q, head_dim, reps, scale, seq_len, False, None, backend)[0]


def gqa_attention_with_weights(
    q: Any,
    k: Any,
    v: Any,
    num_q: int,
    head_dim: int,
    reps: int,
    scale: float,
    seq_len: int,
    capture: bool = False,
    softcap: float | None = None,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """As `gqa_attention`, and with `capture` also the last query's weights [num_q, seq_len].

    Only None means no cap: under a cap of 0 every score is 0.
    """
    for name, count in (("num_q", num_q), ("head_dim", head_dim), ("reps", reps), ("seq_len", seq_len)):
        validate.integer(name, count, name != "seq_len", 2**30)
    if num_q % reps:
        raise ArgumentError(f"num_q is {num_q}; it must be a multiple of reps, {reps}")

    def by_head(argument: str, array: Any, heads: int) -> Any:
        view = view_of(argument, array)
        if view.shape != (seq_len, heads * head_dim):
            raise ArgumentError(f"{argument} has shape {view.shape}; it must be {(seq_len, heads * head_dim)}")
        return view.library.permute(view.array.reshape(1, seq_len, heads, head_dim), (0, 2, 1, 3))

    tensors = by_head("q", q, num_q), by_head("k", k, num_q // reps), by_head("v", v, num_q // reps)
    like = view_of("q", q)
    out = like.empty(like.shape, like.dtype).array
    cap = None if softcap is None else abs(validate.real("softcap", softcap))
    result = attention(
        *tensors, scale=0 if cap == 0 else scale, causal=True, softcap=cap, out=by_head("out", out, num_q),
        return_weights="last" if validate.flag("capture", capture) else None, backend=backend,
    )  # fmt: skip
    return out, result[1][0] if capture else None
