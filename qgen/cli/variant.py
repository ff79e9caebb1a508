"""The flags that name a variant and a target. A command gets them all by taking `variant: VariantFlags`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from qgen.codegen.variant import variant_of
from qgen.errors import ArgumentError, BackendUnavailableError
from qgen.ir import validate
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import CPU_ARCHS, CUDA_ARCHS, Target
from qgen.runtime.cuda import backend_name_of, cuda_backend
from qgen.runtime.select import backend_named

DEFAULT_FORMAT = "affine4_g64"
MAX_TOKENS, MAX_REQUESTS, MAX_KV_HEADS = 2**30, 65536, 65536
Phase = Annotated[str, typer.Option(help="decode or prefill.", metavar="PHASE")]


def _flag(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="Variant")


def why_no_gpu() -> str | None:
    try:
        cuda_backend(None)
    except BackendUnavailableError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class VariantFlags:
    head_dim: Annotated[int, _flag("--head-dim", "Channels of a head.")] = 128
    v_head_dim: Annotated[int | None, _flag("--v-head-dim", "Channels of V, if not those of --head-dim.")] = None
    v_in_k: Annotated[bool, _flag("--v-in-k", "V is K's first channels, as in MLA.")] = False
    gqa: Annotated[int, _flag("--gqa", "Query heads for each KV head.")] = 4
    dtype: Annotated[str, _flag("--dtype", "Of the queries: float16, bfloat16 or float32.", "DTYPE")] = "float16"
    kv: Annotated[str | None, _flag("--kv", f"Format of K and V; by default {DEFAULT_FORMAT}.", "FORMAT")] = None
    k: Annotated[str | None, _flag("--k", "Format of K, if not that of --kv.", "FORMAT")] = None
    v: Annotated[str | None, _flag("--v", "Format of V, if not that of --kv.", "FORMAT")] = None
    causal: Annotated[bool, _flag("--causal", "Hide later keys.")] = False
    window: Annotated[int | None, _flag("--window", "See only this many of the latest keys.")] = None
    softcap: Annotated[float | None, _flag("--softcap", "Cap scores at this, by tanh.")] = None
    paged: Annotated[bool, _flag("--paged", "K and V lie in pages of 16 tokens, or of a format's longer block.")] = (
        False
    )
    target: Annotated[
        str | None,
        _flag("--target", "cpu, cuda, cuda:sm_90a, sim, or an architecture such as sm_90 or avx2; by default the GPU, "
              "else the CPU.", "TARGET"),
    ] = None  # fmt: skip

    def __post_init__(self) -> None:
        if self.window is not None:
            validate.integer("--window", self.window, 1, 2**62)
        if self.softcap is not None and validate.real("--softcap", self.softcap) < 0:
            raise ArgumentError(f"--softcap is {self.softcap}; it must be positive, or 0 for no cap")

    def spec(self) -> AttentionSpec:
        k, v = (next(name for name in (own, self.kv, DEFAULT_FORMAT) if name is not None) for own in (self.k, self.v))
        spec = AttentionSpec(
            head_dim=self.head_dim, v_head_dim=self.head_dim if self.v_head_dim is None else self.v_head_dim,
            gqa=self.gqa, dtype=self.dtype, k_format=k, v_format=k if self.v_in_k and self.v is None else v,
            causal=self.causal, window=self.window is not None, softcap=bool(self.softcap), paged=self.paged,
            v_in_k=self.v_in_k,
        )  # fmt: skip
        variant_of(spec)  # This refuses a format that is unknown, or does not fit the head.
        return spec

    def options(self) -> dict[str, Any]:
        """The arguments of `qgen.attention` that the flags stand for."""
        return {"causal": self.causal, "window": self.window, "softcap": self.softcap}

    def backend_name(self, prefers_gpu: bool = False) -> str:
        """Where the target's kernels run here. A GPU architecture's run in the simulator, or on a GPU that matches."""
        if prefers_gpu and self.target in CUDA_ARCHS and not why_no_gpu():
            target = Target(self.target)
            if target.capability == cuda_backend(None).target.capability:
                return backend_name_of(target)
        if self.target is None:
            return "cpu" if why_no_gpu() else "cuda"
        first = self.target.replace(":", "+").partition("+")[0]
        validate.one_of("--target", first, ("cpu", "cuda", "sim", *CUDA_ARCHS, *CPU_ARCHS))
        return ("sim:" if first in CUDA_ARCHS else "cpu:" if first in CPU_ARCHS else "") + self.target

    def machine(self) -> Target:
        """What to generate code for. It need not be able to run here."""
        name = self.backend_name()
        return Target.parse(name.removeprefix("cpu:")) if name.startswith("cpu:") else backend_named(name).target


def with_variant_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with its parameter `variant`, if it has one, spelt out as flags for typer."""
    own = dict(inspect.signature(command).parameters)
    if own.pop("variant", None) is None:
        return command
    flags = inspect.signature(VariantFlags).parameters

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        variant = VariantFlags(**{name: given.pop(name) for name in flags})
        command(variant=variant, **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own.values(), *flags.values())]
    expanded.__dict__["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded
