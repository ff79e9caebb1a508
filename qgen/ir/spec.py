"""What an attention kernel computes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir import spec_json, validate
from qgen.ir.dtypes import float_dtype
from qgen.ir.expr import Program
from qgen.ir.format import Format
from qgen.ir.mods import describe_params, trace_mod
from qgen.ir.options import FLAGS

MAX_HEAD_DIM = 1024
MAX_GQA = 4096
# A stored spec names any other flag only where it is set, so that qgen 0.1 can still read a shared tuning file.
_ALWAYS_STORED = (
    "head_dim", "v_head_dim", "gqa", "dtype", "k_format", "v_format", "k_dtype", "v_dtype", "out_dtype", "causal",
    "window", "softcap", "mask", "bias", "alibi", "paged", "batch_invariant",
)  # fmt: skip
_STORED = tuple(dict.fromkeys((*_ALWAYS_STORED, *FLAGS, "v_in_k")))


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Everything about an attention call that is fixed when its kernel is compiled.

    The flags say that an option is present; its value is an argument of the call. Lengths, offsets, sinks, the batch
    and the number of KV heads are not part of a spec at all.

    `dtype` is q's. Formats default to it, and so do `out_dtype` and `k_dtype` and `v_dtype`, the dtypes that K and V
    were quantized from, which matter to formats that keep their scales in that type. `params` takes example values:
    only their dtypes and ranks are kept. `score_mod` and `mask_mod` are traced at once, and compare by their traces.

    `v_in_k` says that V is a view of K's first channels, as in MLA. V's format and dtype then default to K's.
    """

    head_dim: int
    v_head_dim: int = None  # type: ignore[assignment]
    gqa: int = 1
    dtype: Any = "float16"
    k_format: str | Format = None  # type: ignore[assignment]
    v_format: str | Format = None  # type: ignore[assignment]
    k_dtype: Any = None
    v_dtype: Any = None
    out_dtype: Any = None
    causal: bool = False
    window: bool = False
    softcap: bool = False
    mask: bool = False
    bias: bool = False
    alibi: bool = False
    paged: bool = False
    batch_invariant: bool = False
    key_blocks: bool = False
    v_in_k: bool = False
    score_mod: Callable[..., Any] | None = field(default=None, compare=False)
    mask_mod: Callable[..., Any] | None = field(default=None, compare=False)
    params: Any = ()
    score_program: Program | None = field(default=None, init=False, repr=False)
    mask_program: Program | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        settled = self.__dict__
        settled["dtype"] = float_dtype("dtype", self.dtype)
        settled["gqa"] = validate.integer("gqa", self.gqa, 1, MAX_GQA)
        for name in ("head_dim", "v_head_dim"):
            size = self.head_dim if settled[name] is None else settled[name]
            settled[name] = validate.integer(name, size, 1, MAX_HEAD_DIM)
        settled["v_in_k"] = validate.flag("v_in_k", self.v_in_k)
        if self.v_in_k:
            if self.v_head_dim > self.head_dim:
                raise ArgumentError(f"v_head_dim is {self.v_head_dim}; v_in_k allows at most K's {self.head_dim}")
            settled |= {f"v_{x}": settled[f"k_{x}"] for x in ("format", "dtype") if settled[f"v_{x}"] is None}
        for name in ("k_dtype", "v_dtype", "out_dtype"):
            settled[name] = self.dtype if settled[name] is None else float_dtype(name, settled[name])
        for name in ("k_format", "v_format"):
            if settled[name] is None:
                settled[name] = self.dtype
            elif not isinstance(settled[name], str | Format):
                raise ArgumentTypeError(f"{name} is {settled[name]!r}; it must be a Format or a format's name")
        for name in FLAGS:
            settled[name] = validate.flag(f"{name} (in a spec, whether the option is present)", settled[name])
        settled["params"] = describe_params(self.params)
        if self.score_mod is not None:
            settled["score_program"] = trace_mod("score_mod", self.score_mod, self.params)
        if self.mask_mod is not None:
            settled["mask_program"] = trace_mod("mask_mod", self.mask_mod, self.params)
        if self.params and self.score_mod is None and self.mask_mod is None:
            raise ArgumentError("params is given, but there is no score_mod or mask_mod to read it")

    def to_json(self) -> str:
        if self.score_mod is not None or self.mask_mod is not None:
            raise ArgumentError("a spec with a score_mod or mask_mod cannot be written as JSON")
        names = (name for name in _STORED if name in _ALWAYS_STORED or getattr(self, name))
        return spec_json.dumps({name: getattr(self, name) for name in names})

    @classmethod
    def from_json(cls, text: str | bytes) -> "AttentionSpec":
        return cls(**spec_json.loads(text, _STORED))
