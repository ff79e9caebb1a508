"""The Jinja environment. Its delimiters keep a template valid-looking C++ and clear of PTX's `{%0, %1}`:

${value}    //% statement    /*# comment #*/
"""

import re
import sys
from functools import cache, partial
from typing import Any

import jinja2
from jinja2.bccache import Bucket

from qgen import store
from qgen.codegen import printer
from qgen.codegen.features import features_of
from qgen.codegen.prune import pruned
from qgen.codegen.signature import TYPE_CODES
from qgen.codegen.summary import summary

_SYNTAX: dict[str, Any] = {
    "variable_start_string": "${",
    "variable_end_string": "}",
    "line_statement_prefix": "//%",
    "block_start_string": "/*%",
    "block_end_string": "%*/",
    "comment_start_string": "/*#",
    "comment_end_string": "#*/",
    "trim_blocks": True,
    "keep_trailing_newline": True,
}


class _StoredTemplates(jinja2.BytecodeCache):
    """Keeps compiled templates in the store: compiling them takes ten times as long as loading a stored kernel."""

    def get_cache_key(self, name: str, filename: str | None = None) -> str:
        """It leaves out where qgen is installed, so that a copy of the store serves elsewhere."""
        return repr((name, _SYNTAX, jinja2.__version__, sys.implementation.cache_tag))

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(store.read((bucket.key, bucket.checksum)) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        store.write((bucket.key, bucket.checksum), bucket.bytecode_to_string())


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        bytecode_cache=_StoredTemplates(),
        loader=jinja2.PackageLoader("qgen"),
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
        finalize=lambda value: str(value).lower() if isinstance(value, bool) else value,
        **_SYNTAX,
    )
    environment.filters.update(type=printer.type_enum, literal=printer.float_literal)
    environment.globals.update(TYPE_CODES=TYPE_CODES)
    return environment


def render(template: str, **context: Any) -> str:
    """A whole translation unit, less the declarations that its kernels do not reach."""
    unit = _environment().get_template(template)
    whole = unit.render(template=template, summary=partial(summary, context), has=features_of(context), **context)
    source = pruned(whole)
    # A statement's line swallows the blank lines after it, so each file's heading gets its own back here.
    return re.sub(r"\n\n\n+", "\n\n", source.replace("\n// ---- ", "\n\n// ---- ")).strip() + "\n"
