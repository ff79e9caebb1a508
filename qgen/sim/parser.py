"""PTX text to an `Entry`: names are resolved through their scopes, and calls are inlined."""

import re
from dataclasses import dataclass, field

import numpy as np

from qgen.sim.syntax import (
    DTYPES,
    Address,
    Entry,
    Instruction,
    Label,
    Negated,
    Operand,
    Register,
    Unsupported,
    Variable,
    literal,
)

_IGNORED = re.compile(r'//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.pragma\s+"(?!used_bytes)[^"]*"\s*;', re.DOTALL)
_USED_BYTES = re.compile(r'\.pragma\s+"used_bytes_mask\s+(\w+)"')
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_LIMIT = re.compile(r"\.(maxntid|reqntid|minnctapersm|maxnreg)\s+(\d+(?:\s*,\s*\d+)*)")
_MODULE_VARIABLE = re.compile(r"\.(?:global|const|shared)\s[^;]*")
_STATEMENT = re.compile(r"\s*(?:([{};])|([\w$%]+)\s*:(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")
_DECLARATOR = re.compile(r"([\w$%]+)\s*((?:\[\s*\d*\s*\]\s*)*)$")
_CALL = re.compile(r"(?:\(([^)]*)\),)?([\w$]+)(?:,\(([^)]*)\))?")


@dataclass
class _Function:
    is_entry: bool
    results: list[str]
    params: list[str]
    directives: str
    start: int
    end: int


@dataclass
class _Scope:
    parent: "_Scope | None"
    names: dict[str, Register | Variable] = field(default_factory=dict)
    families: dict[str, tuple[str, int]] = field(default_factory=dict)  # `.reg .b32 %r<9>` is "%r": ("b32", 9)
    labels: dict[str, Label] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)

    def find(self, name: str) -> Register | Variable | None:
        if found := self.names.get(name):
            return found
        stem = name.rstrip("0123456789")
        if stem != name and stem in self.families and int(name[len(stem) :]) < self.families[stem][1]:
            register = self.names[name] = Register(DTYPES[self.families[stem][0]])
            return register
        return self.parent.find(name) if self.parent else None

    def targets(self, name: str) -> tuple[Label, ...]:
        if name in self.tables:
            return tuple(self.targets(label)[0] for label in self.tables[name])
        if name in self.labels:
            return (self.labels[name],)
        if self.parent is None:
            raise Unsupported(f"there is no label {name}")
        return self.parent.targets(name)


def parse(ptx: str, name: str) -> Entry:
    text = _IGNORED.sub(lambda match: "\n" * match[0].count("\n"), ptx)
    target = re.search(r"\.target\s+sm_(\d+)(\w*)", text)
    if not target or not re.search(r"\.address_size\s+64", text):
        raise Unsupported("the text is not PTX with `.target sm_NN` and `.address_size 64`")
    functions, outside = _split(text)
    if name not in functions or not functions[name].is_entry:
        kernels = ", ".join(key for key, function in functions.items() if function.is_entry)
        raise Unsupported(f"the PTX has no such kernel; it has: {kernels or 'none'}")
    kernel = functions[name]
    limits = {key: tuple(map(int, sizes.split(","))) for key, sizes in _LIMIT.findall(kernel.directives)}
    entry = Entry(name, int(target[1]), [_variable(param, "param") for param in kernel.params], limits)
    module = _Scope(None)
    for declaration in _MODULE_VARIABLE.findall(outside):
        variable = _variable(declaration, declaration.split()[0][1:])
        module.names[variable.name] = variable
    _Inliner(text, functions, module, entry).add((name,), {param.name: param for param in entry.params})
    for instruction in entry.instructions:
        if instruction.opcode.startswith(("wgmma.", "setmaxnreg.")) and target[1] + target[2] != "90a":
            raise Unsupported(f"{instruction} needs `.target sm_90a`")
    return entry


def _split(text: str) -> tuple[dict[str, _Function], str]:
    """The functions that have a body, and the text between them."""
    functions, outside, position = {}, [], 0
    while header := _FUNCTION.search(text, position):
        outside.append(text[position : header.start()])
        position = header.end()
        if header[6] == ";":
            continue
        depth = 1
        for brace in re.compile("[{}]").finditer(text, position):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                break
        else:
            raise Unsupported(f"the body of {header[3]} does not end")
        results, params = ([part for part in (header[i] or "").split(",") if part.strip()] for i in (2, 4))
        functions[header[3]] = _Function(header[1] == "entry", results, params, header[5], position, brace.start())
        position = brace.end()
    return functions, " ".join([*outside, text[position:]])


def _variable(declaration: str, space: str) -> Variable:
    head, _, initial = declaration.partition("=")
    words = re.findall(r"\.(\w+)", head)
    declarator = _DECLARATOR.search(head.strip())
    types = [word for word in words if word in DTYPES]
    if not declarator or not types:
        raise Unsupported(f"cannot read the declaration `{declaration.strip()}`")
    values = re.findall(r"[^\s{},]+", initial)
    item = DTYPES[types[0]].itemsize * (4 if "v4" in words else 2 if "v2" in words else 1)
    size = item
    for extent in re.findall(r"\[\s*(\d*)", declarator[2]):
        size *= int(extent or len(values))
    align = re.search(r"\.align\s+(\d+)", head.partition(".ptr")[0])
    return Variable(declarator[1], space, types[0], size, int(align[1]) if align else item, bool(declarator[2]), values)


class _Inliner:
    def __init__(self, text: str, functions: dict[str, _Function], module: _Scope, entry: Entry) -> None:
        self.text, self.functions, self.module, self.entry = text, functions, module, entry
        self.shared: dict[int, Variable] = {}  # By place in the text: every call of a function sees the same one.

    def add(self, stack: tuple[str, ...], params: dict[str, Register | Variable]) -> None:
        """Append the body of the function on top of the call stack."""
        function, code, text = self.functions[stack[-1]], self.entry.instructions, self.text
        scope = _Scope(self.module, params)
        end, label = Label(), ""
        branches: list[tuple[Instruction, _Scope, str]] = []
        line, counted, used_bytes = 1, 0, None
        for match in _STATEMENT.finditer(text, function.start, function.end):
            mark, statement = match[1], match[3]
            if mark == "{":
                scope = _Scope(scope)
            elif mark == "}":
                scope = scope.parent or scope
            elif match[2]:
                label = match[2]
                scope.labels[label] = Label(len(code))
            elif statement and statement.startswith(".branchtargets"):
                scope.tables[label] = statement.replace(",", " ").split()[1:]
            elif statement and (pragma := _USED_BYTES.match(statement)):
                used_bytes = int(pragma[1], 0)
            elif statement and statement[0] == ".":
                self._declare(statement, scope, match.start())
            elif statement:
                line += text.count("\n", counted, match.start(3))
                counted = match.start(3)
                instruction = self._instruction(statement, scope, line)
                instruction.used_bytes, used_bytes = used_bytes, None
                mnemonic = instruction.opcode.partition(".")[0]
                if mnemonic == "call":
                    self._call(instruction, scope, stack)
                    continue
                if mnemonic in ("bra", "brx"):
                    branches.append((instruction, scope, str(instruction.operands.pop())))
                elif mnemonic == "ret" and not function.is_entry:
                    instruction.opcode, instruction.targets = "bra", (end,)
                code.append(instruction)
        end.position = len(code)
        for instruction, scope, name in branches:
            instruction.targets = scope.targets(name)

    def _declare(self, statement: str, scope: _Scope, place: int) -> None:
        if registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", statement):
            if registers[1] not in DTYPES:
                raise Unsupported(f"unknown register type in `{statement}`")
            for name, count in re.findall(r"([\w$%]+)\s*(?:<(\d+)>)?", registers[2]):
                if count:
                    scope.families[name] = (registers[1], int(count))
                else:
                    scope.names[name] = Register(DTYPES[registers[1]])
            return
        space = statement.split()[0][1:]
        if space not in ("shared", "local", "param", "const", "global"):
            raise Unsupported(f"unknown directive `{statement}`")
        # The arguments of a call are private to a thread, like its local memory.
        variable = _variable(statement, "local" if space == "param" else space)
        scope.names[variable.name] = self.shared.setdefault(place, variable) if space == "shared" else variable

    def _instruction(self, statement: str, scope: _Scope, line: int) -> Instruction:
        parts = _INSTRUCTION.match(statement)
        guard = self._operand(parts[1].replace(" ", ""), scope) if parts and parts[1] else None
        if not parts or not (guard is None or isinstance(guard, Register | Negated)):
            raise Unsupported(f"cannot read `{statement}` (PTX line {line})")
        rest = "".join(parts[3].split())
        if parts[2].startswith("call"):
            return Instruction(parts[2], [rest], guard, line, statement)
        operands = [self._operand(operand, scope) for operand in _OPERAND.findall(rest)]
        return Instruction(parts[2], operands, guard, line, statement)

    def _operand(self, text: str, scope: _Scope) -> Operand:
        first = text[0]
        if first == "[":
            base, offset = re.split(r"(?=[+-])|$", text[1:-1], maxsplit=1)
            displacement = int(literal(offset.lstrip("+"), np.dtype(np.int64))[0]) if offset else 0
            return Address(self._operand(base, scope), displacement)
        if first == "!":
            return Negated(self._operand(text[1:], scope))
        if first == "{" or "|" in text:
            parts = tuple(self._operand(part, scope) for part in re.split("[,|]", text.strip("{}")))
            return parts if len(parts) > 1 else parts[0]
        if "+" in text and not first.isdigit() and first != "-":
            return self._operand(f"[{text}]", scope)
        found = scope.find(text)
        if isinstance(found, Variable) and found.space != "param" and found not in self.entry.variables:
            self.entry.variables.append(found)
        return found or text

    def _call(self, call: Instruction, scope: _Scope, stack: tuple[str, ...]) -> None:
        parts = _CALL.fullmatch(str(call.operands[0]))
        if not parts or parts[2] not in self.functions or parts[2] in stack or call.guard:
            raise Unsupported(f"{call}: only direct, unguarded, non-recursive calls of functions in the PTX can run")
        callee = self.functions[parts[2]]
        actuals = [scope.find(name) for name in re.findall(r"[^,]+", f"{parts[1] or ''},{parts[3] or ''}")]
        formals = [_variable(formal, "local").name for formal in callee.results + callee.params]
        bound = {formal: actual for formal, actual in zip(formals, actuals, strict=False) if actual}
        if not len(bound) == len(formals) == len(actuals):
            raise Unsupported(f"{call}: the arguments do not match the function")
        self.add((*stack, parts[2]), bound)
