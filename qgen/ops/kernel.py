"""`qgen.compile`, and the kernels it returns."""

import inspect
from functools import partial
from typing import Any

from qgen.arrays.attention_call import AttentionCall, check_attention
from qgen.codegen.attention import plan_attention, typical_problem
from qgen.codegen.plan import Plan
from qgen.codegen.variant import variant_of
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import CUDA_ARCHS, Target
from qgen.ops.attention import execute
from qgen.ops.replay import Replays
from qgen.runtime import nvrtc, tunings
from qgen.runtime.select import backend_named, select_backend

# Options that a spec settles, and the arguments that must be present just when its flags are set.
_SETTLED = ("causal", "batch_invariant", "out_dtype", "score_mod", "mask_mod")
_FLAGGED = {"window": "window", "softcap": "softcap", "mask": "mask", "bias": "bias", "alibi": "alibi_slopes",
            "paged": "page_table"}  # fmt: skip
_SHAPED = ("dtype", "head_dim", "v_head_dim", "gqa", "k_format", "v_format", "k_dtype", "v_dtype", "params")
_OPTIONS = tuple(inspect.signature(check_attention).parameters)[3:]


def compile(spec: AttentionSpec, target: str = "cpu") -> "Kernel":
    """Builds `spec`'s decode kernel now; its other kernels are built when first needed.

    `target` is a back end ("cpu", "cuda", "sim"), or an architecture such as "sm_90", which needs no GPU.
    """
    return Kernel(spec, target)


class Kernel:
    """A spec, compiled for a target. Call it as `qgen.attention`, less the options that the spec settles."""

    def __init__(self, spec: AttentionSpec, target: str) -> None:
        if not isinstance(spec, AttentionSpec):
            raise ArgumentTypeError(f"spec is a {type(spec).__name__}; it must be an AttentionSpec")
        self.spec, self.target = spec, target
        self._variant = variant_of(spec)
        self._settled = {name: getattr(spec, name) for name in _SETTLED}
        self._replays = Replays()
        self._choose: Any = ()
        if isinstance(target, str) and target.startswith("sm_"):
            self._machine = Target(target)
            for launch in self._plan("decode").launches:
                nvrtc.compile_cubin(launch.module.source, self._machine, launch.module.name)
        else:
            backend = backend_named(target)
            self._machine, self._choose = backend.target, tunings.preferred(self._variant, backend)
            for launch in self._plan("decode").launches:
                backend.load(launch.module)

    def __repr__(self) -> str:
        return f"Kernel({self.spec}, {self.target!r})"

    def _plan(self, phase: str) -> Plan:
        return plan_attention(self._variant, typical_problem(self._variant, phase), self._machine, self._choose)

    @property
    def source(self) -> str:
        """The decode kernel, as self-contained C++ or CUDA."""
        return self._plan("decode").launches[0].module.source

    @property
    def prefill_source(self) -> str:
        return self._plan("prefill").launches[0].module.source

    def __call__(self, q: Any, k: Any, v: Any, *, out: Any = None, **options: Any) -> Any:
        arguments = {"q": q, "k": k, "v": v, "out": out, **options}
        if (result := self._replays.attempt(arguments)) is not None:
            return result
        if unknown := options.keys() - _OPTIONS:
            raise ArgumentTypeError(f"a kernel takes no argument {min(unknown)!r}; it takes {', '.join(_OPTIONS)}")
        for name in options.keys() & self._settled.keys():
            if name != "out_dtype" and options[name] != self._settled[name]:
                raise ArgumentError(f"{name} is {options[name]!r}, but the kernel's spec says {self._settled[name]!r}")
        call = check_attention(q, k, v, **(self._settled | options))
        if variant_of(call.spec) is not self._variant:
            self._check_fits(call)
        backend = select_backend("cuda" if self.target in CUDA_ARCHS else self.target, call.q)
        if self.target in CUDA_ARCHS and backend.target != self._machine:
            raise ArgumentError(f"the kernel was compiled for {self.target}, but the arrays' GPU is {backend.target}")
        has_mods = self.spec.score_mod or self.spec.mask_mod  # which are traced anew at each call
        return execute(call, backend, out, record=None if has_mods else partial(self._replays.record, arguments))

    def _check_fits(self, call: AttentionCall) -> None:
        """Only the traces of the user's functions may differ: what they close over may have changed."""
        compiled, called = self._variant.spec, call.spec
        for flag, argument in _FLAGGED.items():
            if getattr(compiled, flag) != getattr(called, flag):
                need = "needs" if getattr(compiled, flag) else "takes no"
                raise ArgumentError(f"the kernel's spec has {flag}={getattr(compiled, flag)}, so it {need} {argument}")
        for name in (*_SHAPED, "out_dtype"):
            if getattr(compiled, name) != getattr(called, name):
                raise ArgumentError(
                    f"the arguments have {name}={getattr(called, name)!r}, but the kernel's spec has "
                    f"{name}={getattr(compiled, name)!r}"
                )
