"""`qgen.compile`, and the kernels it returns."""

from collections.abc import Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Self

from qgen import store
from qgen.arrays.attention_arguments import AttentionArguments, split_attention
from qgen.arrays.attention_shape import AttentionShape, attention_shape
from qgen.codegen.attention import every_module, plan_attention, typical_problem
from qgen.codegen.plan import Plan
from qgen.codegen.variant import variant_of
from qgen.errors import ArgumentError, ArgumentTypeError
from qgen.ir.options import OPTIONS
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import CUDA_ARCHS, WGMMA, Target
from qgen.ops.attention import bind_attention
from qgen.ops.prepared import PreparedCall
from qgen.runtime import nvdisasm, nvrtc, tunings
from qgen.runtime.backend import Backend
from qgen.runtime.cuda import backend_name_of
from qgen.runtime.select import backend_named, select_backend

# A spec settles these options. It says of the flagged ones only whether they are present.
_SETTLED = tuple(name for name, row in OPTIONS.items() if row.flag and not (row.c_type or row.axes or name == "params"))
_FLAGGED = {row.flag: name for name, row in OPTIONS.items() if row.flag and (row.c_type or row.axes)}
_SHAPED = ("dtype", "head_dim", "v_head_dim", "gqa", "k_format", "v_format", "k_dtype", "v_dtype", "params")
_OWN = {"spec", "target", "_variant", "_settled", "_given", "_last_fitting", "_preferred", "_machine", "_backend_name"}


def compile(spec: AttentionSpec, target: str = "cpu") -> "Kernel":
    """Builds `spec`'s decode kernel now; its other kernels are built when first needed, or by `build_all`.

    `target` is a back end ("cpu", "cuda", "cuda:sm_90a", "sim"), or an architecture such as "sm_90", which needs
    no GPU.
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
        self._given = {name: value for name, value in self._settled.items() if value is not OPTIONS[name].default}
        self._last_fitting: AttentionShape | None = None
        self._preferred: Sequence[Schedule] = ()
        if isinstance(target, str) and target.startswith("sm_"):
            self._machine = Target(target)
            self._backend_name = backend_name_of(self._machine)
            for launch in self._plan("decode").launches:
                nvrtc.compile_cubin(launch.module.source, self._machine, launch.module.name)
        else:
            backend, self._backend_name = backend_named(target), target
            self._machine, self._preferred = backend.target, tunings.preferred(self._variant, backend)
            for launch in self._plan("decode").launches:
                backend.load(launch.module)

    if not TYPE_CHECKING:  # Type checkers and `inspect` go on seeing the signature of __init__.

        @wraps(__init__)
        def __new__(cls, *arguments: Any, **options: Any) -> Self:
            # A pickle from 0.1 begins with this call. It would go on to fail on fields whose classes are gone.
            if cls is Kernel and not arguments and not options:
                raise ArgumentTypeError("a Kernel needs arguments; if qgen 0.1 pickled it, run: qgen upgrade OLD NEW")
            return super().__new__(cls)

    def build_all(self) -> int:
        """Puts every kernel that a call of the spec can take in the kernel cache. Returns how many there are."""
        if self.target in CUDA_ARCHS:
            name = self._backend_name
            raise ArgumentError(f"no call loads what is built for {self.target}; build for {name}, on that GPU")
        store.check_writable()
        modules = every_module(self._variant, self._machine, self._preferred)
        for module in modules:
            backend_named(self.target).store(module)
        return len(modules)

    def __repr__(self) -> str:
        return f"Kernel({self.spec}, {self.target!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.spec, self.target), self.__getstate__()

    def __getstate__(self) -> Any:
        """What a user or a subclass has added. With `__slots__`, Python makes that a pair."""
        state = super().__getstate__()
        added = {name: value for name, value in vars(self).items() if name not in _OWN}
        return (added, state[1]) if isinstance(state, tuple) else added

    def _plan(self, phase: str) -> Plan:
        return plan_attention(self._variant, typical_problem(self._variant, phase), self._machine, self._preferred)

    @property
    def source(self) -> str:
        """The decode kernel, as self-contained C++ or CUDA."""
        return self._plan("decode").main.module.source

    @property
    def prefill_source(self) -> str:
        return self._plan("prefill").main.module.source

    @property
    def ptx(self) -> str:
        """The decode kernel's, from NVRTC."""
        return nvrtc.compile_ptx(*self._for_nvrtc("decode", "PTX"))

    @property
    def prefill_ptx(self) -> str:
        return nvrtc.compile_ptx(*self._for_nvrtc("prefill", "PTX"))

    @property
    def sass(self) -> str:
        """The decode kernel's machine code, as nvdisasm prints it."""
        return nvdisasm.listing_of(nvrtc.compile_cubin(*self._for_nvrtc("decode", "SASS")))

    @property
    def prefill_sass(self) -> str:
        return nvdisasm.listing_of(nvrtc.compile_cubin(*self._for_nvrtc("prefill", "SASS")))

    def _for_nvrtc(self, phase: str, product: str) -> tuple[str, Target, str]:
        if not self._machine.is_cuda:
            raise ArgumentError(f"a kernel for {self.target!r} has no {product}; compile for a GPU, as with 'sm_90'")
        module = self._plan(phase).main.module
        return module.source, WGMMA if module.has_wgmma else self._machine, module.name

    def __call__(self, q: Any, k: Any, v: Any, *, out: Any = None, **options: Any) -> Any:
        executable, results = bind_attention(*self._check(q, k, v, options), out)
        executable.run()
        return results

    def prepare(self, q: Any, k: Any, v: Any, *, out: Any = None, **options: Any) -> PreparedCall:
        """As `qgen.prepare`."""
        return PreparedCall(*self._check(q, k, v, options), out)

    def _check(
        self, q: Any, k: Any, v: Any, options: Mapping[str, Any]
    ) -> tuple[AttentionArguments, AttentionShape, Backend]:
        for name, value in options.items():
            if name in self._settled and name != "out_dtype" and value != self._settled[name]:
                raise ArgumentError(f"{name} is {value!r}, but the kernel's spec says {self._settled[name]!r}")
        arguments = split_attention(q, k, v, {**self._given, **options}, self.spec.v_in_k)
        shape = attention_shape(arguments.shape, arguments)
        if shape is not self._last_fitting:
            self._check_fits(shape.spec)
            self._last_fitting = shape
        backend = select_backend(self._backend_name, arguments.q)
        if self.target in CUDA_ARCHS and backend.target.capability != self._machine.capability:
            raise ArgumentError(f"the kernel was compiled for {self.target}, but the arrays' GPU is {backend.target}")
        return arguments, shape, backend

    def _check_fits(self, called: AttentionSpec) -> None:
        """Only the traces of the user's functions may differ: what they close over may have changed."""
        compiled, called = self._variant.spec, variant_of(called).spec
        for flag, argument in _FLAGGED.items():
            if getattr(compiled, flag) != getattr(called, flag):
                need = "needs" if getattr(compiled, flag) else "takes no"
                raise ArgumentError(f"the kernel's spec has {flag}={getattr(compiled, flag)}, so it {need} {argument}")
        for name in (*_SHAPED, "out_dtype", "v_in_k"):
            if getattr(compiled, name) != getattr(called, name):
                raise ArgumentError(
                    f"the arguments have {name}={getattr(called, name)!r}, but the kernel's spec has "
                    f"{name}={getattr(compiled, name)!r}"
                )


def _unpickle(cls: type[Kernel], spec: AttentionSpec, target: str) -> Kernel:
    """Pickles name this function, so it must stay."""
    kernel = object.__new__(cls)  # A subclass's constructor may take other arguments.
    Kernel.__init__(kernel, spec, target)
    return kernel
