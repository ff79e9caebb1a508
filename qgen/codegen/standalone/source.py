"""Joins a kernel, as the back ends compile it, to its C declaration and to the host code that launches it."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qgen.codegen.attention import plan_attention, typical_problem
from qgen.codegen.cpu import decode
from qgen.codegen.cuda import attention as cuda
from qgen.codegen.cuda import limits
from qgen.codegen.plan import Module
from qgen.codegen.render import render
from qgen.codegen.standalone.arguments import options_of, rows_of
from qgen.codegen.standalone.manual import STATUSES, describe_arrays
from qgen.codegen.variant import variant_of
from qgen.errors import ArgumentError
from qgen.ir.options import MAX_LENGTH, MAX_POSITION
from qgen.ir.spec import AttentionSpec
from qgen.ir.target import WGMMA_REGISTERS, Target

DEFAULT_NAME = "qgen_attention"

_NEEDS_PYTHON = ("mask", "bias", "key_blocks", "score_mod", "mask_mod", "batch_invariant")
_TAKEN = re.compile(  # by C, by C++, by compilers and by the file itself
    r"align(as|of)|and(_eq)?|asm|auto|bit(and|or)|bool|break|case|catch|char(\d+_t)?|class|compl|concept"
    r"|const(eval|expr|init)?|continue|co_(await|return|yield)|decltype|default|delete|do|double|else|enum|explicit"
    r"|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not(_eq)?|nullptr"
    r"|operator|x?or(_eq)?|private|protected|public|register|requires|restrict|return|short|(un)?signed|sizeof|static"
    r"|(const|dynamic|reinterpret|static)_cast|static_assert|struct|switch|template|this|thread_local|throw|true|try"
    r"|type(def|id|name|of|of_unqual)|union|using|virtual|void|volatile|wchar_t|while"
    r"|linux|main|std|unix|qgen(_input|_output|_status|_status_name)?|[A-Z0-9_]+"
)


def standalone_source(spec: AttentionSpec, target: Target, phase: str, name: str, cxx_flags: Sequence[str] = ()) -> str:
    """A CPU's file is to be built with `cxx_flags`."""
    _check_name(name)
    if unserved := [option for option in _NEEDS_PYTHON if getattr(spec, option)]:
        raise ArgumentError(f"a standalone kernel cannot have {' or '.join(unserved)}; call it through qgen.attention")
    variant = variant_of(spec)
    problem, rows = typical_problem(variant, phase), rows_of(variant)
    launch: dict[str, Any]
    if target.is_cuda:
        problem = replace(problem, alignment={each.field: each.alignment for each in rows})
        work, kernel = cuda.default_kernel(variant, problem, target)
        module, is_balanced = kernel.module, work.scheduler == "balanced"
        most_queries = cuda.most_balanced_queries(variant) if is_balanced else None
        packs_queries = is_balanced  # A grid over packed requests needs a balanced launch before it.
        command = ["nvcc", "-std=c++17", "-O2", "-ftz=true", _architecture_flag(target), "-Xcompiler=-fPIC"]
        launch = {"kernel": kernel, "scheduler": work.scheduler, "limits": limits, "registers": WGMMA_REGISTERS}
    else:
        module, packs_queries = plan_attention(variant, problem, target).main.module, True
        most_queries = decode.TILE_ROWS // spec.gqa if module.name == "decode" else None
        command, launch = ["c++", *cxx_flags, "-DQGEN_NO_STRICT_ALIASING", "-pthread"], {}
    command += ["-c", f"{name}.{'cu' if target.is_cuda else 'cpp'}"]
    source = render(
        "standalone/cuda.cu" if target.is_cuda else "standalone/cpu.cpp", name=name, spec=spec, k=variant.k,
        v=variant.v, target=target, module=module, kernel_source=_with_internal_linkage(module), rows=rows,
        options=options_of(variant, packs_queries), packs_queries=packs_queries, most_queries=most_queries,
        command=textwrap.wrap(" ".join(command), 110, break_on_hyphens=False), max_length=MAX_LENGTH,
        max_position=MAX_POSITION, layout=describe_arrays(variant, target), statuses=STATUSES, **launch,
    )  # fmt: skip
    # A C compiler reads even the lines that it skips, and takes a digit separator for an open quote.
    return re.sub(r"\b\d\w*(?:'\w{2,})+", lambda number: number[0].replace("'", ""), source)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,47}", name):
        raise ArgumentError(
            f"the name {name!r} must be a C identifier of up to 48 letters and digits that begins with a letter, and "
            f"has underscores only singly and inside it"
        )
    if _TAKEN.fullmatch(name):
        raise ArgumentError(f"the name {name!r} is reserved, as keywords and names in capitals are; choose another")


def _architecture_flag(target: Target) -> str:
    """-arch would also make portable PTX, which has no wgmma."""
    return f"-gencode=arch=compute_90a,code={target}" if target.has_wgmma else f"-arch={target}"


def _with_internal_linkage(module: Module) -> str:
    """Back ends look kernels up by name. Here several files, whose kernels have one name, must link together."""
    exported = r'^(#define KERNEL\S*) extern "C"(?: __attribute__\S+)?'
    source, count = re.subn(exported, r"\1 static", module.source, flags=re.MULTILINE)
    assert count == 1, "a module defines KERNEL once"
    return source
