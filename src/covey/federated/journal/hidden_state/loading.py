"""Checks whether the app's source loads weights into a model before each use of it.

A model that is only for scoring is used like that, so a resume loses nothing with it. The best model so far, or
Lookahead's slow weights, are read as an earlier round has left them.
"""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from types import CodeType

from covey.federated.journal.hidden_state.syntax import FunctionTree, Mention, called, has_name, is_name, tree_of

_LOADING = re.compile("_?(set|load|assign|restore)(_.*)?|copy_|copyto|update")
_WITHOUT_WEIGHTS = {"keys", "shape", "dtype", "device", "size", "numel", "zero_grad", "compile", "summary"}
_GIVING_ITSELF = {"eval", "train", "requires_grad_", "to", "cpu", "cuda", "state_dict", "parameters"}
_GIVING_PARTS = {"items", "values", "named_parameters"}
_MOST_CALLS = 8  # that are followed, one inside the other


class _Use(IntEnum):
    """What a piece of code does first with the weights. Of several uses in one statement, the greatest counts."""

    NONE = 0
    LOAD = 1
    READ = 2


def reads_old_weights(mentions: Sequence[Mention], functions: Mapping[str, CodeType], others: Collection[str]) -> bool:
    """Whether any of these reads the model before it has loaded it.

    `functions` are the app's own by name, and calls of them are followed. `others` are the attributes of the object
    that are no part of its model.
    """
    return any(_LoadFinder(mention, functions, others, 0).first_use() is _Use.READ for mention in mentions)


def _store(statement: ast.AST) -> _Use:
    """Classify an assignment to a part of the model. A constant, as in `net.training = False`, is no weight."""
    if not isinstance(statement, ast.Assign):
        return _Use.READ
    return _Use.NONE if isinstance(statement.value, ast.Constant) else _Use.LOAD


def _gives_itself(call: ast.AST, part: ast.AST) -> bool:
    """Whether this call's result is still the model or its weights, as that of `net.eval()` is."""
    if not isinstance(call, ast.Call):
        return False
    return called(call) in (_GIVING_ITSELF | _GIVING_PARTS if call.func is part else {"next", "getattr"})


class _LoadFinder:
    """Goes through one function, in the order of its statements."""

    def __init__(
        self, mention: Mention, functions: Mapping[str, CodeType], others: Collection[str], depth: int
    ) -> None:
        self._mention, self._functions, self._others, self._depth = mention, functions, others, depth
        self._loaded_if: set[str] = set()  # the conditions under which it has been loaded so far

    def first_use(self) -> _Use:
        tree = tree_of(self._mention.code)
        if tree is None or self._depth > _MOST_CALLS:
            return _Use.NONE
        return self._block(tree, tree.body, self._mention.name)

    def _block(self, tree: FunctionTree, body: Iterable[ast.stmt], name: str) -> _Use:
        uses = (self._statement(tree, statement, name) for statement in body)
        return next((use for use in uses if use), _Use.NONE)

    def _statement(self, tree: FunctionTree, statement: ast.stmt, name: str) -> _Use:
        since = self._mention.since
        if (statement.end_lineno or 0) < since or isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return _Use.NONE
        is_under_way = statement.lineno <= since
        if isinstance(statement, ast.If) and ast.dump(statement.test) in self._loaded_if:
            return _Use.READ if self._block(tree, statement.orelse, name) is _Use.READ else _Use.NONE
        if isinstance(statement, ast.For) and self._loads_each_array(tree, statement, name):
            return _Use.LOAD
        parts = [] if is_under_way else [one for one in tree.reads(name) if tree.statement_of(one) is statement]
        for choice in ast.walk(statement) if parts else ():
            if isinstance(choice, ast.IfExp) and ast.dump(choice.test) in self._loaded_if:
                parts = [part for part in parts if part not in ast.walk(choice.body)]
        use = max((self._use(tree, part) for part in parts), default=_Use.NONE)
        if use:
            return use
        clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        blocks = [getattr(statement, field, []) for field in ("body", "orelse", "finalbody")]
        uses = [self._block(tree, block, name) for block in (*blocks, *(clause.body for clause in clauses))]
        if _Use.READ in uses:
            return _Use.READ
        if isinstance(statement, ast.If) and uses[0] is _Use.LOAD:
            self._loaded_if.add(ast.dump(statement.test))
        is_certain = is_under_way or isinstance(statement, ast.With | ast.Try | ast.For) or uses[0] is uses[1]
        return uses[0] if is_certain else _Use.NONE

    def _loads_each_array(self, tree: FunctionTree, loop: ast.For, name: str) -> bool:
        """As in `for weight, array in zip(net.parameters(), arrays): weight.copy_(array)`."""
        pairs: Iterable[tuple[ast.expr, ast.expr]] = [(loop.target, loop.iter)]
        if isinstance(loop.iter, ast.Call) and called(loop.iter) == "zip" and isinstance(loop.target, ast.Tuple):
            pairs = zip(loop.target.elts, loop.iter.args, strict=False)
        targets = (part for target, source in pairs if has_name(source, name) for part in ast.walk(target))
        return any(isinstance(one, ast.Name) and self._block(tree, loop.body, one.id) is _Use.LOAD for one in targets)

    def _use(self, tree: FunctionTree, variable: ast.Name) -> _Use:
        """What is done with the variable here, after any attributes, indices and calls such as `eval()`."""
        part: ast.AST = variable
        while True:
            parent = tree.parents[part]
            if isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is part:
                attribute = getattr(parent, "attr", "")
                if part is variable and attribute in self._others:
                    return _Use.NONE
                if isinstance(parent.ctx, ast.Store):
                    return _store(tree.parents[parent])
                if attribute in _WITHOUT_WEIGHTS:
                    return _Use.NONE
            elif not _gives_itself(parent, part):
                break
            part = parent
        if isinstance(parent, ast.Expr) or (isinstance(parent, ast.Assign) and is_name(parent.targets[0], variable.id)):
            return _Use.NONE
        if isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Name):
            mention = Mention(self._mention.code, parent.targets[0].id, parent.end_lineno or 0)
            return _LoadFinder(mention, self._functions, (), self._depth + 1).first_use()
        is_dict = called(part) == "state_dict" or (part is variable and isinstance(parent, ast.For))
        if is_dict and (isinstance(parent, ast.comprehension | ast.For) or called(parent) == "zip"):
            return _Use.NONE  # only its keys
        if isinstance(parent, ast.comprehension):
            member = parent.target.elts[-1] if isinstance(parent.target, ast.Tuple) else parent.target
            inside = set(ast.walk(tree.parents[parent])) - {variable}
            uses = (self._use(tree, one) for one in tree.reads(getattr(member, "id", "")) if one in inside)
            return max(uses, default=_Use.NONE)
        if isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot):
            return _Use.NONE
        call = tree.parents[parent] if isinstance(parent, ast.keyword) else parent
        return self._call(call, part, variable) if isinstance(call, ast.Call) else _Use.READ

    def _call(self, call: ast.Call, part: ast.AST, variable: ast.Name) -> _Use:
        is_owner = call.func is part
        is_first_of_several = len(call.args) + len(call.keywords) > 1 and call.args[:1] == [part]
        name = "__call__" if call.func is variable else called(call)
        if name == "print":
            return _Use.NONE
        if name == "vector_to_parameters" or (_LOADING.fullmatch(name) and (is_owner or is_first_of_several)):
            return _Use.LOAD
        is_on_an_attribute = (
            is_owner and part is not variable and not is_name(getattr(part, "value", part), variable.id)
        )
        code = self._functions.get(name)
        if code is None or is_on_an_attribute:
            return _Use.READ
        parameters = code.co_varnames[: code.co_argcount]
        arguments = [call.func, *call.args] if parameters[:1] == ("self",) else call.args
        given = dict(zip(arguments, parameters, strict=False)) | {one.value: one.arg or "" for one in call.keywords}
        parameter = given.get(part)  # type: ignore[call-overload]
        if not parameter:
            return _Use.READ
        return _LoadFinder(Mention(code, parameter), self._functions, self._others, self._depth + 1).first_use()
