"""What a function does with its variables, read from its bytecode."""

import dis
import itertools
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import NamedTuple

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_DECISIONS = ("COMPARE_OP", "POP_JUMP", "TO_BOOL")
_PADDING = ("TO_BOOL", "EXTENDED_ARG")
_ORDERINGS = ("<", "<=", ">", ">=")


class Liveness(NamedTuple):
    """The local variables whose value at the head of a loop may be read."""

    in_round: frozenset[str]  # before the next pass of the loop has ended
    anywhere: frozenset[str]  # also after the loop
    assigned: frozenset[str]  # those of them that a pass of the loop may give a new value


@lru_cache(maxsize=256)
def liveness(code: CodeType, offset: int) -> Liveness:
    """Find the live variables of the loop that asks for its next round at this bytecode offset."""
    instructions, handlers = _steps(code), dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    place = {instruction.offset: at for at, instruction in enumerate(instructions)}
    head = place[max(start for start in place if start <= offset)]
    successors: list[list[int]] = []
    for at, instruction in enumerate(instructions):
        goes_on = at + 1 < len(instructions) and not instruction.opname.startswith(_NEVER_GO_ON)
        following = [at + 1] if goes_on else []
        following += [place[instruction.argval]] if instruction.opcode in _JUMPS else []
        following += [place[entry.target] for entry in handlers if entry.start <= instruction.offset < entry.end]
        successors.append(following)
    accesses = [_accesses(instruction) for instruction in instructions]

    def is_read(name: str, starts: list[int]) -> bool:
        pending, seen = list(starts), {head}
        while pending:
            at = pending.pop()
            if at not in seen:
                seen.add(at)
                first = next((verb for verb, other in accesses[at] if other == name), None)
                if first == "LOAD":
                    return True
                pending += [] if first else successors[at]
        return False

    # An inner `def` may read a variable at any time. A comprehension or a lambda reads it where it stands.
    inner = [one for one in code.co_consts if isinstance(one, CodeType) and one.co_name.isidentifier()]
    shared = frozenset(name for one in (code, *inner) for name in one.co_freevars)
    names = {*code.co_varnames, *code.co_cellvars}
    in_round = shared | {name for name in names if is_read(name, [head + 1])}
    anywhere = in_round | {name for name in names - in_round if is_read(name, successors[head])}
    body = accesses[head + 1 : successors[head][1]] if instructions[head].opname == "FOR_ITER" else []
    stored = {name for pairs in body for verb, name in pairs if verb == "STORE"}
    return Liveness(in_round, anywhere, anywhere & stored)


@lru_cache(maxsize=256)
def assigned(code: CodeType) -> frozenset[str]:
    """The names that a function gives a value, not counting its parameters' first ones."""
    pairs = (pair for one in _nested(code) for step in _steps(one) for pair in _accesses(step))
    return frozenset(name for verb, name in pairs if verb == "STORE")


@lru_cache(maxsize=256)
def deciding(code: CodeType) -> frozenset[str]:
    """The names that a function compares or branches on directly, as in `if score > best`."""
    found: set[str] = set()
    steps = _steps(code)
    for at, step in enumerate(steps):
        if step.opname.startswith(_DECISIONS):
            operands = steps[max(at - 2, 0) : at] if step.opname == "COMPARE_OP" else [steps[at - 1]]
            for operand in reversed(operands):
                if not operand.opname.startswith("LOAD") or operand.opname == "LOAD_ATTR":
                    break
                found.update(name for _, name in _accesses(operand))
    return frozenset(found)


@lru_cache(maxsize=256)
def filled_on_demand(code: CodeType) -> frozenset[str]:
    """The variables that a function fills whenever it finds them empty, as in `if data is None: data = load()`.

    For an attribute that is filled so, it is the name of its object.
    """
    steps = [step for step in _steps(code) if step.opname not in _PADDING]
    found = set()
    for at, step in enumerate(steps[:-3]):
        is_attribute = steps[at + 1].opname == "LOAD_ATTR"
        tested, test, jump = steps[at + is_attribute : at + is_attribute + 3]
        if test.opname == "CONTAINS_OP":
            is_filling = test.arg == 1 and jump.opname.endswith("IF_FALSE")  # `not in`
        else:
            jump, is_filling = test, test.opname.endswith(("IF_NOT_NONE", "IF_TRUE"))
        loaded = _accesses(step) if is_filling and jump.opcode in _JUMPS else []
        if loaded:
            name = loaded[-1][1]
            branch = [other for other in steps if jump.offset < other.offset < jump.argval]
            if is_attribute:
                is_filled = any(other.opname.endswith("ATTR") and other.argval == tested.argval for other in branch)
            else:
                is_filled = any(name == used for other in branch for _, used in _accesses(other))
            if is_filled and (step.opname == "LOAD_GLOBAL" or not _follows_a_condition(steps[at - 1], step)):
                found.add(name)
    return frozenset(found)


def _follows_a_condition(before: dis.Instruction, step: dis.Instruction) -> bool:
    """As in `if round == 2 and snapshot is None`, which a resumed run may never reach again."""
    lines = {one.positions and one.positions.lineno for one in (before, step)}
    return before.opname.startswith("POP_JUMP") and len(lines) == 1


@lru_cache(maxsize=256)
def compared(code: CodeType) -> frozenset[str]:
    """The variables whose contents a function ranks, as in `losses[-1] > min(losses)` or `loss < best["loss"]`."""
    return frozenset(name for step in _ranked(code) for _, name in _accesses(step))


@lru_cache(maxsize=256)
def compares_own_attribute(methods: tuple[CodeType, ...]) -> bool:
    """Whether a class ranks an attribute that it also updates, as one for early stopping does with its best score."""
    updated = updated_attributes(methods)
    return any(step.opname == "LOAD_ATTR" and step.argval in updated for code in methods for step in _ranked(code))


@lru_cache(maxsize=256)
def updated_attributes(methods: tuple[CodeType, ...]) -> frozenset[str]:
    """The attributes that a class sets after it has made an object."""
    steps = (step for code in methods if code.co_name != "__init__" for step in _steps(code))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def _ranked(code: CodeType) -> Iterator[dis.Instruction]:
    """The operands of each `<` and `>`. A test for emptiness, by `len` or against 0, ranks nothing."""
    steps = _steps(code)
    for at, step in enumerate(steps):
        is_against_zero = steps[at - 1].opname.startswith("LOAD") and steps[at - 1].argval == 0
        if step.opname == "COMPARE_OP" and step.argval in _ORDERINGS and not is_against_zero:
            for operand, before in itertools.pairwise(reversed(steps[:at])):
                if not _is_within(operand.positions, step.positions):
                    break
                if before.argval != "len":
                    yield operand


def _is_within(inner: dis.Positions | None, outer: dis.Positions | None) -> bool:
    if not (inner and outer) or None in (*inner, *outer):
        return False
    return (inner.lineno, inner.col_offset) >= (outer.lineno, outer.col_offset)


@lru_cache(maxsize=256)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that a function names, with the functions defined inside it."""
    return frozenset(name for one in _nested(code) for name in one.co_names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=256)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Each verb with its variable. From Python 3.13 on, one instruction may have two."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return list(zip(_verbs(instruction.opname), names, strict=False))


@cache
def _verbs(opname: str) -> list[str]:
    is_access = re.search("FAST|DEREF|GLOBAL|CLOSURE", opname) and opname != "LOAD_FAST_AND_CLEAR"
    return re.findall("LOAD|STORE|DELETE", opname) if is_access else []
