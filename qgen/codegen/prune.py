"""Drops from a source what no kernel reaches, so that a header can offer more than each kernel takes.

It goes by names alone, so overloads and specialisations stay or go together. A declaration of a form that it does not
know stays, with all that it names: kernels, static_asserts, operators and #if blocks are among those.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

_COMMENT_OR_LITERAL = re.compile(r"""//.*|/\*(?s:.*?)\*/|"(?:[^"\\\n]|\\.)*"|'(?<!\w')(?:[^'\\\n]|\\.)'""")
_NAME = re.compile(r"(?<![^.]\.)\b[A-Za-z_]\w*")  # After a dot it would be a member's.
_NAMESPACE_EDGE = re.compile(r"namespace( \w+)? \{$|\}$")
_EMPTY_NAMESPACE = re.compile(r"namespace (\w+) \{\s*\}.*\n")
_HEADING = re.compile(r"\n(?=// ---- )")
_EMPTY_SECTION = re.compile(r"// ---- .*(?:\n//.*|\n)*")

# These match an outline, which has "@" for each pair of parentheses or braces, and no template arguments.
_TYPE = re.compile(r"(?:struct|class|union|enum class) (?:alignas@ )?(\w+)(?: ?:[^@;]*)? ?@?;")
_ALIAS = re.compile(r"using (\w+) =[^;]*;")
_CONSTANTS = re.compile(r"constexpr [\w: *&]+(?:\[\w*\])* =[^;]*;")
_FUNCTION = re.compile(r"(?:[\w:]+[ *&]+)+(\w+)@(?: ?@|;)")
_INLINE = re.compile(r"template <|(?:\w+ )*(?:INLINE|inline|CONSTEXPR|constexpr) ")  # Others are compiled if unused.


@dataclass(frozen=True, eq=False)
class _Declaration:
    text: str  # This begins with its comment, and ends with the blank lines that follow it.
    names: frozenset[str]  # With none, it stays.
    uses: frozenset[str]


def pruned(source: str) -> str:
    declarations = list(map(_declaration, _split(source)))
    reached = _reached_names(declarations)
    kept = "".join(
        each.text if not each.names or each.names & reached else "\n" * each.text.endswith("\n\n")
        for each in declarations
    )
    kept = _EMPTY_NAMESPACE.sub(lambda match: match[0] if f"using namespace {match[1]};" in kept else "", kept)
    intact = set(_HEADING.split(source))
    return "\n".join(each for each in _HEADING.split(kept) if each in intact or not _EMPTY_SECTION.fullmatch(each))


def _reached_names(declarations: list[_Declaration]) -> set[str]:
    by_name = defaultdict(list)
    for each in declarations:
        for name in each.names:
            by_name[name].append(each)
    reached: set[str] = set()
    pending = [each for each in declarations if not each.names]
    while pending:
        each = pending.pop()
        for name in each.uses - reached:
            reached.add(name)
            pending += by_name.get(name, ())
    return reached


def _split(source: str) -> Iterator[str]:
    """The declarations of all namespaces, and what lies between them. Each begins in the first column."""
    text, depth, has_code = "", 0, False
    for lines in re.split(r"\n(?=\S)", source.removesuffix("\n")):
        text += lines + "\n"
        code = _code(lines)
        if not code:
            is_whole = not has_code and lines.endswith("\n")  # A comment that stands apart is its section's.
        elif not has_code and _NAMESPACE_EDGE.match(code):
            is_whole = True
        else:
            has_code = True
            depth += code.count("{") - code.count("}") + code.startswith("#if") - code.startswith("#endif")
            is_whole = depth == 0 and (code.endswith((";", "}")) or (code[0] == "#" and code[-1] != "\\"))
        if is_whole:
            yield text
            text, has_code = "", False
    yield text


@lru_cache(maxsize=4096)
def _code(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub("", text).strip()


@lru_cache(maxsize=4096)
def _declaration(text: str) -> _Declaration:
    code = _code(text)
    return _Declaration(text, frozenset(_declared_names(code)), frozenset(_NAME.findall(code)))


def _declared_names(code: str) -> list[str]:
    if macro := re.match(r"#(?:define|undef) (\w+)", code):
        return [macro[1]]
    outline = _collapsed(_collapsed(code, r"\{[^{}]*\}", "@"), r"\([^()]*\)", "@")
    outline = " ".join(_collapsed(outline.replace(" << ", " "), r"(?:template |(?<=\w))<[^<>;]*>", "").split())
    if match := _TYPE.fullmatch(outline) or _ALIAS.fullmatch(outline):
        return [match[1]]
    if _CONSTANTS.fullmatch(outline):
        return re.findall(r"(\w+)(?:\[\w*\])* = ", outline)
    if _INLINE.match(code) and "operator" not in outline and (match := _FUNCTION.fullmatch(outline)):
        return [match[1]]
    return []


def _collapsed(code: str, brackets: str, mark: str) -> str:
    """Puts `mark` in the place of nested brackets, from the innermost out."""
    count = 1
    while count:
        code, count = re.subn(brackets, mark, code)
    return code
