"""Describes the public interface, and compares it with the pinned one.

`python -m tests.interface` pins what has been added. It refuses while anything is removed or changed.
"""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np
import torch
import typer

import qgen
from qgen import cli, errors
from qgen.ir.target import CPU_ARCHS, CUDA_ARCHS
from qgen.kvcache.policy import PRESETS

PINNED = Path(__file__).parent / "interface.json"
MODULES = (
    "qgen", "qgen.cli", "qgen.compat", "qgen.formats", "qgen.reference", "qgen.sim", "qgen.integrations.torch",
    "qgen.integrations.transformers", "qgen.integrations.vllm",
)  # fmt: skip
PROTOCOLS = ("__call__", "__getitem__", "__setitem__", "__len__", "__copy__", "__deepcopy__")
RESULTS = ("Counters", "ModelCache", "Quality")  # Users get these classes' instances, and never construct them.
REQUIRED = "required"


def argument(position, default):
    """What a caller relies on. One with no position goes by keyword."""
    return default if position is None else f"#{position} {default}"


def signature_of(function):
    described = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described["*" if each.kind is each.VAR_POSITIONAL else "**"] = "any"
        elif each.name != "self":
            default = REQUIRED if each.default is each.empty else repr(each.default)
            name = each.name + "/" * (each.kind is each.POSITIONAL_ONLY)
            described[name] = argument(None if each.kind is each.KEYWORD_ONLY else position, default)
    return described


def members_of(name, kind):
    """Less those of another library's base class, which follow that library."""
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith("qgen")]
    for member in {*dir(kind), *inspect.get_annotations(kind)}:
        if (member[0] != "_" or member in PROTOCOLS) and not any(member in vars(base) for base in foreign):
            value = getattr(kind, member, None)
            yield f"{name}.{member}", signature_of(value) if inspect.isroutine(value) else {"is": "attribute"}


def python_names():
    found = {f"qgen.errors.{name}": value for name, value in vars(errors).items() if inspect.isclass(value)}
    for module in map(importlib.import_module, MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in found.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            yield name, {base.__name__: "base" for base in value.__mro__[1:-3]}
        else:
            is_called = callable(value) and value.__name__ not in RESULTS
            yield name, signature_of(value) if is_called else {"is": "class" if callable(value) else "module"}
            if inspect.isclass(value):
                yield from members_of(name, value)


def instances():
    """Attributes that only an instance has, and the prepared calls, whose classes have no public name."""
    x = np.zeros((1, 1, 1, 64), np.float16)
    cache = qgen.KVCache("float16", 1, 1, 64)
    for value in (cache, qgen.compile(qgen.AttentionSpec(head_dim=64))):
        yield from (
            (f"qgen.{type(value).__name__}.{name}", {"is": "attribute"}) for name in vars(value) if name[0] != "_"
        )
    cache.reserve(1)
    yield from members_of("qgen.prepare()", type(qgen.prepare(x, x, x)))
    yield from members_of("qgen.KVCache.prepare()", type(cache.prepare(x, x, x)))


def operator():
    arrays = importlib.import_module("qgen.integrations.torch.custom_op")._ARRAYS
    schema = torch.ops.qgen.attention.default._schema
    described = {"->": " ".join(str(each.type) for each in schema.returns), "mutates": str(schema.is_mutable)}
    for position, each in enumerate(schema.arguments):
        default = repr(each.default_value) if each.has_default_value() else REQUIRED
        described[each.name] = argument(None if each.kwarg_only else position, f"{each.real_type} {default}")
    yield "torch.ops.qgen.attention", described
    # The schema has only the list's type, but an exported program relies on each array's place in it.
    yield "torch.ops.qgen.attention arrays", {name: f"#{position}" for position, name in enumerate(arrays)}


def type_name(kind):
    return re.sub(r"[\w.]+\.| \| None", "", inspect.formatannotation(kind))


def commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as run:
        cli.main([])
    top = typer.main.get_command(run.call_args.args[0])
    for name, command in {"qgen": top, **{f"qgen {name}": each for name, each in top.commands.items()}}.items():
        described, positional = {}, [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            kind, *_ = get_args(inspect.signature(command.callback).parameters[each.name].annotation)
            default = REQUIRED if each.required else json.dumps(each.default, default=str)
            spellings = [f"#{positional.index(each)}"] if each in positional else [*each.opts, *each.secondary_opts]
            described |= dict.fromkeys(spellings, f"{type_name(kind)} {default}")
        yield f"$ {name}", described


def strings():
    yield "formats", dict.fromkeys(qgen.formats.names(), "name")
    yield "targets", dict.fromkeys(CUDA_ARCHS + CPU_ARCHS, "name")
    policies = {name: qgen.KVCache(name, 1, 1, 64).policy for name in PRESETS}
    yield "presets at 64 channels", {
        name: " ".join(map(str, (each.k, each.v, each.keep_first, each.keep_recent))) for name, each in policies.items()
    }  # fmt: skip


def current():
    return dict(entry for part in (python_names, instances, operator, commands, strings) for entry in part())


def breaks(pinned, now):
    """What a program that was written against `pinned` could notice."""
    found = [f"{name} is gone" for name in pinned if name not in now]
    for name in sorted(pinned.keys() & now.keys()):
        old, new = pinned[name], now[name]
        found += [
            f"{name}: {key} was {old[key]}, and is {new.get(key, 'gone')}" for key in old if new.get(key) != old[key]
        ]
        found += [f"{name}: {key} is new and required" for key in new if key not in old and new[key].endswith(REQUIRED)]
    return found


def is_promised(name, pinned, docs):
    """A class's member is public only once the docs name it."""
    is_member = re.fullmatch(r".*\.[A-Z]\w+\.([a-z]\w*)", name)
    return name in pinned or not is_member or re.search(rf"[`.]{is_member[1]}\b|\b{is_member[1]}=", docs)


if __name__ == "__main__":
    pinned, interface = json.loads(PINNED.read_text()), current()
    if broken := breaks(pinned, interface):
        sys.exit("\n".join(broken))
    docs = "".join(page.read_text() for page in PINNED.parents[1].glob("docs/*.md"))
    names = sorted(name for name in interface if is_promised(name, pinned, docs))
    lines = (f" {json.dumps(name)}: {json.dumps(interface[name])}" for name in names)
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
