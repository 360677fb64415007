"""What the app's source does with a counter, a flag or a time."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType

from covey.federated.journal.hidden_state.syntax import FunctionTree, Mention, called, has_name, is_name, tree_of

_PRINTING = {"print", "pprint", "debug", "info", "warn", "warning", "error", "set_description", "set_postfix"}
_LOGGING = _PRINTING | {"log", "log_metric", "log_metrics", "add_scalar", "add_scalars", "append", "write", "writerow"}
_LOGGING_HELPER = re.compile("_?(log|print|report|show|plot)(_.*)?")
_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "process_time", "now"}
_WRITING = re.compile(
    "(?i)save|dump|write|open|export|checkpoint|upload|copyfile|copy2|tofile|to_(csv|json|parquet|pickle)"
)


def is_built_up(mentions: Sequence[Mention]) -> bool:
    """Whether the variable gets its new value from its old one, as in `step += 1`."""
    return any(
        isinstance(assignment, ast.AugAssign) or has_name(assignment.value, name)
        for tree, name in _trees(mentions)
        for assignment in _assignments(tree, name)
    )


def is_time_of_day(mentions: Sequence[Mention]) -> bool:
    """Whether the variable is set from a clock, as in `began = time.time()` and `seconds += time.time() - began`."""
    for tree, name in _trees(mentions):
        names = [name]
        for current in names:
            terms = [term for assignment in _assignments(tree, current) for term in _terms(assignment.value)]
            if any(called(term) in _CLOCKS for term in terms):
                return True
            names += {term.id for term in terms if isinstance(term, ast.Name)}.difference(names)
    return False


def is_only_printed(mentions: Sequence[Mention]) -> bool:
    """Whether the variable has a say in nothing but messages."""
    has_source = bool(mentions) and all(tree_of(mention.code) for mention in mentions)
    return has_source and not any(_goes_beyond(tree, name, _PRINTING) for tree, name in _trees(mentions))


def is_more_than_logged(mentions: Sequence[Mention]) -> bool:
    """Whether the variable has a say in anything but messages and the values of metrics."""
    return any(_goes_beyond(tree, name, _LOGGING) for tree, name in _trees(mentions))


def sets_a_period(mentions: Sequence[Mention], attributes: Collection[str] | None = None) -> bool:
    """Whether the variable is divided into periods, as in `len(history) % 5`. With `attributes`, only those count."""
    for tree, name in _trees(mentions):
        for part in tree.nodes:
            if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mod | ast.FloorDiv):
                read = {inner.attr for inner in ast.walk(part.left) if isinstance(inner, ast.Attribute)}
                counts = has_name(part.left, name) and (attributes is None or not read.isdisjoint(attributes))
                if counts and not _only_shows(tree.statement_of(part), name, _LOGGING):
                    return True
    return False


def guards_a_file(mentions: Sequence[Mention]) -> bool:
    """Whether a branch on the variable writes a file, as in `if not is_saved: save(model)`."""
    return any(
        isinstance(branch, ast.If)
        and has_name(branch.test, name)
        and any(_WRITING.search(called(part)) for part in ast.walk(branch))
        for tree, name in _trees(mentions)
        for branch in tree.nodes
    )


def writes_files(mention: Mention, functions: Mapping[str, Collection[CodeType]]) -> bool:
    """Whether the loop at this mention's line may write a file, itself or through the app's `functions`."""
    pending, seen = [mention], set[str]()
    for code, _, line in pending:
        tree = tree_of(code)
        if tree is None:
            return True
        loops = [
            part for part in tree.nodes if isinstance(part, ast.For) and part.lineno <= line <= (part.end_lineno or 0)
        ]
        names = {called(part) for part in (ast.walk(loops[0]) if loops else tree.nodes)} | {"__call__"}
        if any(map(_WRITING.search, names)):
            return True
        pending += [Mention(callee, "") for name in names - seen for callee in functions.get(name, ())]
        seen |= names
    return False


def _terms(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub):
        return [*_terms(value.left), *_terms(value.right)]
    return [value]


def _trees(mentions: Sequence[Mention]) -> Iterator[tuple[FunctionTree, str]]:
    for mention in mentions:
        tree = tree_of(mention.code)
        if tree:
            yield tree, mention.name


def _assignments(tree: FunctionTree, name: str) -> Iterator[ast.Assign | ast.AugAssign]:
    for part in tree.nodes:
        if isinstance(part, ast.Assign | ast.AugAssign) and any(is_name(one, name) for one in _targets(part)):
            yield part


def _targets(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, ast.AugAssign):
        return [statement.target]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [one for target in targets for one in (target.elts if isinstance(target, ast.Tuple) else [target])]


def _goes_beyond(tree: FunctionTree, name: str, harmless: Collection[str]) -> bool:
    """Whether the variable, or another that is computed from it, is used for more than calls of these functions."""
    shared = {one for part in tree.nodes if isinstance(part, ast.Global | ast.Nonlocal) for one in part.names} - {name}
    names = [name]
    for current in names:
        for statement in map(tree.statement_of, tree.reads(current)):
            targets = [one.value if isinstance(one, ast.Subscript) else one for one in _targets(statement)]
            variables = {target.id for target in targets if isinstance(target, ast.Name)} - shared
            if targets and len(variables) == len(targets):
                names += variables.difference(names)
            elif not _only_shows(statement, name, harmless):
                return True
    return False


def _only_shows(statement: ast.stmt, name: str, harmless: Collection[str]) -> bool:
    """A branch may also set the variable itself. It may not log, since that would decide which metrics there are."""
    if isinstance(statement, ast.If):
        return all(_only_shows(inner, name, _PRINTING) for inner in (*statement.body, *statement.orelse))
    targets = _targets(statement)
    if targets:
        return all(is_name(target, name) for target in targets)
    function = called(statement.value) if isinstance(statement, ast.Expr) else ""
    is_a_helper = harmless is _LOGGING and _LOGGING_HELPER.fullmatch(function) is not None
    return isinstance(statement, ast.Pass) or function in harmless or is_a_helper
