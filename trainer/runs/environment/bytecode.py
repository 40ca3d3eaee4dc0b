"""Reads compiled code: what it computes, whatever its layout, and which names it uses."""

import dis
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

# These come and go with the breaks between lines.
_FILLERS = ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
# A class or a module stores these about its own text.
_ABOUT_THE_TEXT = ("__doc__", "__firstlineno__")
_STORES_INTO = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR")
_MUTATORS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear")


@dataclass
class Bytecode:
    """One function, class body or module, with all that is defined inside it."""

    operations: list[tuple[str, Any]] = field(default_factory=list)
    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # A relative one starts with its dots.
    mutated: set[str] = field(default_factory=set)  # It assigns to these, or changes them in place.


@lru_cache(maxsize=4096)
def read_bytecode(code: CodeType) -> Bytecode:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    # From Python 3.13, two uses of local variables on one line may be a single instruction.
    offsets = [each.offset for each in instructions for _ in range(each.opname.count("_FAST") or 1)]
    found = Bytecode(imports=_imports(instructions), mutated=_mutated(code, instructions))
    found.operations.append(("ARGUMENTS", (code.co_argcount, code.co_kwonlyargcount)))
    for each in instructions:
        name, value = each.opname, each.argval
        if isinstance(value, CodeType):
            inner = read_bytecode(value)
            value = inner.operations
            for kind in ("globals", "attributes", "imports", "mutated"):
                getattr(found, kind).update(getattr(inner, kind))
        elif each.opcode in dis.hasjrel:
            value = bisect_left(offsets, value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))  # Its order differs from process to process.
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(value)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            found.attributes.add(value)
        if name == "STORE_NAME" and value in _ABOUT_THE_TEXT:
            found.operations.pop()
        elif kinds := re.findall("(?:LOAD|STORE)_FAST", name):
            found.operations += zip(kinds, value if kinds[1:] else [value], strict=True)
        else:
            found.operations.append((name, value))
    return found


def _imports(instructions: list[dis.Instruction]) -> set[str]:
    """`from a import b` gives both `a` and `a.b`, since `b` may be a module."""
    found = set()
    for position, each in enumerate(instructions):
        if each.opname == "IMPORT_NAME":
            level, names = (before.argval for before in instructions[position - 2 : position])
            module = "." * level + each.argval
            prefix = f"{module}." if each.argval else module
            found |= {module, *(prefix + name for name in names or ())}
    return found


def _mutated(code: CodeType, instructions: list[dis.Instruction]) -> set[str]:
    """In `seen[key] = 1` and `seen.append(1)`, the change starts where `seen` stands."""

    def start(each: dis.Instruction) -> tuple[int | None, int | None]:
        return (each.positions.lineno, each.positions.col_offset) if each.positions else (0, 0)

    changes = {
        start(each)
        for each in instructions
        if each.opname in _STORES_INTO
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _MUTATORS)
    }
    on_self = {start(each) for each in instructions if each.argval == "self"}
    return {
        each.argval
        for each in instructions
        if each.opname == "STORE_GLOBAL"
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        or (each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") and start(each) in changes)
        or (each.opname == "STORE_ATTR" and start(each) not in on_self)
    }
