"""Attention with every score written out, one request and one KV head at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qgen.arrays import indices
from qgen.arrays.attention_arguments import split_attention
from qgen.arrays.attention_shape import check_attention
from qgen.arrays.libraries import view_of, view_of_values
from qgen.arrays.qtensor import QTensor
from qgen.errors import ArgumentError
from qgen.ir.mods import call_mod
from qgen.ir.spec import AttentionSpec
from qgen.reference import operands
from qgen.reference.quantization import decode, host_array

Array = np.ndarray[Any, Any]


@np.errstate(all="ignore")
def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """As `qgen.attention`, less `backend` and `out`. It also takes float64, and always returns float64."""
    arguments = split_attention(_narrowed("q", q), _narrowed("k", k), _narrowed("v", v), options)
    call = check_attention(arguments)
    scalars = arguments.scalars | dict(call.constants)
    indices.check_contents(scalars | arguments.arrays)
    scores_shape = call.scores_shape(scalars["kv_len"])
    queries = host_array("q", view_of("q", q)).astype(np.float64)
    keys, values = (
        decode(name, packed, "float32") if isinstance(given, QTensor) else host_array(name, view_of(name, given))
        for name, given, packed in (("k", k, arguments.k), ("v", v, arguments.v))
    )
    arrays = {name: host_array(name, view) for name, view in arguments.arrays.items()}
    params = {
        param.name: operands.param(view_of_values(param.name, options["params"][param.name]).numpy())
        for param in call.spec.params
    }
    for name in {"mask", "bias"} & arrays.keys():
        arrays[name] = np.broadcast_to(arrays[name], scores_shape)

    out, lse = np.zeros(call.out_shape), np.full(call.out_shape[:-1], -np.inf)
    weights = np.zeros(scores_shape) if call.return_weights else None
    for b in range(call.batch):
        if "cu_seqlens_q" in arrays:
            rows = slice(*arrays["cu_seqlens_q"][b : b + 2].tolist())
            request_q, request_out, request_lse = (array[rows].swapaxes(0, 1) for array in (queries, out, lse))
        else:
            request_q, request_out, request_lse = queries[b], out[b], lse[b]
        n_keys = int(arrays["seq_lens"][b]) if "seq_lens" in arrays else scalars["kv_len"]
        j = np.arange(int(arrays["kv_start"][b]) if "kv_start" in arrays else 0, n_keys)
        for kv_head in range(call.kv_heads):
            heads = slice(kv_head * call.spec.gqa, (kv_head + 1) * call.spec.gqa)
            page, slot = divmod(j, keys.shape[2] or 1)
            at = (arrays["page_table"][b, page], kv_head, slot) if call.spec.paged else (b, kv_head, j)
            dots = request_q[heads] @ keys[at].astype(np.float64).T
            scores = _scores(call.spec, arrays, scalars, params, dots, b, heads, j, n_keys)
            sinks = arrays["sinks"][heads, None, None].astype(np.float64) if "sinks" in arrays else -np.inf
            p, request_lse[heads] = _softmax(scores, sinks)
            request_out[heads] = _weighted_sum(p, scores, values[at].astype(np.float64))
            if weights is not None:
                weights[b, heads][..., j] = p

    results = [out, lse] if call.return_lse else [out]
    if weights is not None:
        summed = weights[:, :, -1:] if call.return_weights == "last" else weights
        results.append(weights if call.return_weights == "all" else summed.sum(axis=2))
    return tuple(results) if len(results) > 1 else out


def _narrowed(argument: str, tensor: Any) -> Any:
    """A stand-in that lets float64 arrays through the argument checks."""
    if not isinstance(tensor, QTensor) and (view := view_of(argument, tensor)).dtype == "float64":
        return np.broadcast_to(np.float32(0), view.shape)
    return tensor


def _scores(
    spec: AttentionSpec,
    arrays: dict[str, Array],
    scalars: dict[str, Any],
    params: dict[str, Any],
    dots: Array,
    b: int,
    heads: slice,
    j: Array,
    n_keys: int,
) -> Array:
    """Scores [heads, queries, keys], with -inf for hidden keys."""
    n_queries = dots.shape[1]
    kv_offset = int(arrays["kv_offsets"][b]) if "kv_offsets" in arrays else scalars.get("kv_offset", 0)
    q_offset = int(arrays["q_offsets"][b]) if "q_offsets" in arrays else scalars.get("q_offset")
    if q_offset is None:
        q_offset = kv_offset + n_keys - n_queries
    h = np.arange(heads.start, heads.stop)[:, None, None]
    q_pos, kv_pos = (q_offset + np.arange(n_queries))[None, :, None], (kv_offset + j)[None, None, :]
    positions = [x.view(operands.KernelArray) for x in (np.full((1, 1, 1), b), h, q_pos, kv_pos)]

    scores = dots * scalars["scale"]
    if spec.softcap:
        scores = scalars["softcap"] * np.tanh(scores / scalars["softcap"])
    if spec.bias:
        scores = scores + arrays["bias"][b, heads][..., j].astype(np.float64)
    if spec.alibi:
        scores = scores - arrays["alibi_slopes"].astype(np.float64)[h] * np.abs(q_pos - kv_pos)
    if spec.score_mod is not None:
        modified = call_mod("score_mod", spec.score_mod, [scores.view(operands.KernelArray), *positions], params)
        narrow = np.asarray(modified, np.float32)
        scores = np.where(np.isinf(narrow), narrow, np.asarray(modified, np.float64))  # It overflows as a kernel's.

    visible = np.ones(dots.shape, bool)
    if spec.causal:
        visible &= kv_pos <= q_pos
    if spec.window:
        visible &= q_pos - kv_pos < scalars["window"]
    if spec.mask:
        visible &= arrays["mask"][b, heads][..., j]
    if spec.mask_mod is not None:
        visible &= np.asarray(call_mod("mask_mod", spec.mask_mod, positions, params))
    if spec.key_blocks:
        visible &= _listed(arrays["key_blocks"], scalars, b, heads.start // spec.gqa, n_queries, j)
    return np.where(visible, scores, -np.inf)


def _listed(key_blocks: Array, scalars: dict[str, Any], b: int, kv_head: int, n_queries: int, j: Array) -> Array:
    """[queries, keys]: whether the key's block is on the query's list."""
    lists = key_blocks[b % key_blocks.shape[0], kv_head % key_blocks.shape[1]]
    seen = np.array([np.isin(j // scalars["block_keys"], blocks) for blocks in lists]).reshape(len(lists), len(j))
    return np.asarray(seen[np.arange(n_queries) // scalars["block_queries"]])


def _softmax(scores: Array, sinks: Any) -> tuple[Array, Array]:
    """Weights along the last axis, and the log of their denominator."""
    row_max = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    row_max = np.where(row_max == -np.inf, 0, row_max)
    terms = np.exp(scores - row_max)
    row_sum = terms.sum(axis=-1, keepdims=True) + np.exp(sinks - row_max)
    return np.where(scores == -np.inf, 0, terms / row_sum), (row_max + np.log(row_sum))[..., 0]


def _weighted_sum(p: Array, scores: Array, values: Array) -> Array:
    """`p @ values`, in which a value that is not finite spoils only the rows that see it."""
    finite = np.isfinite(values)
    if finite.all():
        return np.asarray(p @ values)
    return np.where((scores != -np.inf) @ ~finite, np.nan, p @ np.where(finite, values, 0))


@np.errstate(all="ignore")
def merge(outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Array, Array]:
    """As `qgen.merge`, in float64."""
    if len(outs) != len(lses) or not len(outs):
        raise ArgumentError(f"there are {len(outs)} outs and {len(lses)} lses; they must be as many, and at least one")
    out, lse = (
        np.stack([host_array(name, view_of(name, part)).astype(np.float64) for part in parts], axis=-1)
        for name, parts in (("outs", outs), ("lses", lses))
    )
    shares, merged_lse = _softmax(lse, -np.inf)
    return np.where(lse[..., None, :] == -np.inf, 0, out * shares[..., None, :]).sum(axis=-1), merged_lse
