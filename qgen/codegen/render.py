"""The Jinja environment. Its delimiters keep a template valid-looking C++ and clear of PTX's `{%0, %1}`:

${value}    //% statement    /*# comment #*/
"""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from qgen.codegen import printer
from qgen.codegen.signature import TYPE_CODES
from qgen.ir.dtypes import FLOAT8


def _type_enum(dtype: str | None) -> str:
    return f"Type::{FLOAT8.get(dtype, dtype).upper()}" if dtype else "Type::NONE"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("qgen"),
        undefined=StrictUndefined,
        variable_start_string="${",
        variable_end_string="}",
        line_statement_prefix="//%",
        block_start_string="/*%",
        block_end_string="%*/",
        comment_start_string="/*#",
        comment_end_string="#*/",
        trim_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        finalize=lambda value: str(value).lower() if isinstance(value, bool) else value,
    )
    environment.filters.update(type=_type_enum, literal=printer.float_literal)
    environment.globals.update(TYPE_CODES=TYPE_CODES)
    return environment


def render(template: str, **context: Any) -> str:
    source = _environment().get_template(template).render(template=template, **context)
    # A statement's line swallows the blank lines after it, so each file's heading gets its own back here.
    return re.sub(r"\n+(?=// ---- )", "\n\n", re.sub(r"\n{3,}", "\n\n", source)).strip() + "\n"
