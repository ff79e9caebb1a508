"""The comment that opens a source. Formats are described and not named, since a name is the user's text."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from qgen.codegen.conversion import Conversion
from qgen.ir.layout import RowLayout
from qgen.ir.options import FLAGS
from qgen.ir.schedule import Schedule
from qgen.ir.spec import AttentionSpec

_COLUMNS, _LABEL_COLUMNS = 120, 10


def summary(context: Mapping[str, Any]) -> str:
    """`context` is what the template is rendered with."""
    return "\n".join(
        textwrap.fill(
            text,
            _COLUMNS,
            initial_indent=f"// {label:{_LABEL_COLUMNS}}",
            subsequent_indent="// " + " " * _LABEL_COLUMNS,
        )
        for label, text in _rows(context)
    )


def _rows(context: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if spec := context.get("spec"):
        yield "Variant", _attention(spec)
        yield "K", _format(context["k"])
        yield "V", "the first channels of K" if spec.v_in_k else _format(context["v"])
        if cache := context["cache"]:
            yield "Cache", f"a KVCache with pages of {cache.page_tokens} tokens"
        yield "Schedule", _schedule(context["schedule"], context.get("scheduler"))
    elif conversions := context.get("conversions"):
        for label, conversion in zip(("K", "V") if len(conversions) == 2 else ("Variant",), conversions, strict=True):
            yield label, f"{conversion.dtype} {'to' if conversion.encodes else 'from'} {_format(conversion.span)}"
            yield "Schedule", _spans(conversion)
    else:
        yield "Variant", f"up to {context['parts']} parts into {context['dtype']}"


def _attention(spec: AttentionSpec) -> str:
    sizes = (f"{name}={getattr(spec, name)}" for name in ("head_dim", "v_head_dim", "gqa", "dtype", "out_dtype"))
    return ", ".join([*sizes, *(name for name in (*FLAGS, "score_mod", "mask_mod") if getattr(spec, name))])


def _format(layout: RowLayout) -> str:
    format = layout.format
    block = "row" if format.block == "row" else f"{format.block} {format.axis}s"
    parts = (
        format.element.name,
        format.zero and f"zero at {format.zero}",
        layout.scale_type and f"a scale{' and a bias' * format.bias} in {layout.scale_type} for each {block}",
        layout.record_bytes and f"in records of {layout.record_bytes} bytes",
        format.rotate and "rotated",
        format.center and f"less the mean of each {format.center} tokens",
    )
    return ", ".join(str(part) for part in parts if part)


def _schedule(schedule: Schedule, scheduler: str | None) -> str:
    knobs = {field.name: getattr(schedule, field.name) for field in fields(Schedule)} | {"scheduler": scheduler}
    return ", ".join(f"{name}={value}" for name, value in knobs.items() if value)


def _spans(conversion: Conversion) -> str:
    threads = f", threads for each span={conversion.threads.lanes}" if conversion.threads else ""
    return f"channels in a span={conversion.span.width}{threads}"
