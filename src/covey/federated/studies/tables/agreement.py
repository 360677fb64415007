"""Each site says what its table holds, and the server settles the columns and classes from that."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from covey.core.errors import UsageError, sample
from covey.federated.studies.analytics.suppression import is_small
from covey.federated.studies.tables import spelling
from covey.federated.studies.tables.files.cells import tidy
from covey.federated.studies.tables.files.errors import TableError
from covey.federated.studies.tables.files.grid import MAX_CELLS
from covey.federated.studies.tables.files.reading import indicator
from covey.federated.studies.tables.kinds import MAX_LEVELS, ColumnKind
from covey.federated.studies.tables.shares import OWN, SAMPLE, ClientRows
from covey.federated.studies.tables.survey import TableRequest

logger = logging.getLogger("covey")

MAX_CLASSES = 100
MAX_EXPANDED_CELLS = 10 * MAX_CELLS

_TO_USE = "To use one, name it with --set columns= or categories="
_LEFT_OUT = {
    ColumnKind.ID: "columns that look like ids are left out: {}. " + _TO_USE,
    ColumnKind.CODE: "columns that look like codes are left out: {}. " + _TO_USE,
    ColumnKind.DATE: "columns of dates are left out: {}",
    ColumnKind.TEXT: "columns of text with too many different values for a category are left out: {}",
    ColumnKind.CATEGORY: "columns of text whose values repeat too seldom for a category are left out: {}",
}

Surveys: TypeAlias = Mapping[str, Mapping[str, Any]]  # by the client's name


def survey(share: ClientRows, request: TableRequest) -> dict[str, Any]:
    """Describe a site's table for the server.

    All that leaves the site here is its columns' names, kinds, common levels and classes, and counts of rows.
    """
    frame, target = share.frame, request.target
    labelled = frame.dropna(subset=target) if target else frame
    classes = sorted(set(labelled[target])) if target else []
    # Otherwise a wrong target would send a column of names or measurements to the server.
    if len(classes) > MAX_CLASSES or len(classes) > max(20, len(labelled) / 2):
        raise TableError(
            f"the target {target!r} has {len(classes):,} different values in {len(labelled):,} rows, too many for "
            "classes; name the column of classes with --set target=NAME"
        )
    rare = share.rare_classes(request.min_cell)
    unlabelled = len(frame) - len(labelled)
    return {
        **share.profile._asdict(),
        "classes": [name for name in classes if name not in rare],
        "has_rare_classes": bool(rare),
        "note": share.note,
        "is_random": share.is_random,
        "rows": len(labelled),
        "unlabelled": None if is_small(unlabelled, request.min_cell) else unlabelled,
    }


def raise_problems(surveys: Surveys, source: str) -> None:
    """Stop the run if a site could not read its table."""
    problems = _grouped(surveys, "problem")
    if problems:
        raise UsageError("\n".join(_attributed(problems, source)[:10]))


def settle(surveys: Surveys, request: TableRequest) -> dict[str, Any]:
    """Work out the schema from the sites' surveys, all but its scaling. Raise `UsageError` if the sites disagree."""
    source = _source(surveys, request)
    raise_problems(surveys, source)
    for note in _attributed(_grouped(surveys, "note"), source):
        logger.warning("%s", note)
    unlabelled = [
        f"{own['unlabelled']:,} at {name}" if own["unlabelled"] else f"fewer than {request.min_cell} at {name}"
        for name, own in surveys.items()
        if own["unlabelled"] != 0
    ]
    if unlabelled:
        logger.warning("rows with nothing in the column %r are left out: %s", request.target, sample(unlabelled))
    holders = {name: own for name, own in surveys.items() if own["rows"]}
    if not holders:
        raise UsageError("no client has any rows" + (f" with a value in {request.target!r}" if unlabelled else ""))
    idle = [name for name in surveys if name not in holders]
    if idle:
        logger.warning("no rows are held by %s", sample(idle))
    columns, categories = _columns(holders, request, source)
    return {
        "columns": columns,
        "categories": categories,
        "missing": list(request.missing),
        "sites": list(surveys),
        "target": request.target,
        "classes": _classes(holders, request.target, request) if request.target else [],
        "rows": {name: own["rows"] for name, own in holders.items()},
        "source": source,
        "min_cell": request.min_cell,
    }


def _source(surveys: Surveys, request: TableRequest) -> str:
    sources = _grouped(surveys, "source")
    if len(sources) > 1:
        lacking = [name for name in surveys if name not in sources.get(OWN, ())]
        raise UsageError(
            f"no table was given to {sample(lacking)}, though other clients have their own; start each node with "
            "--config data=FILE, or give each site its data in the --sites file"
        )
    if OWN in sources and request.data:
        logger.warning("every client has its own table, so %s is not used", request.data)
    if SAMPLE in sources:
        logger.warning("using the app's sample table; give yours with --set data=FILE, or a node's --config data=FILE")
    return next(iter(sources))


def _columns(holders: Surveys, request: TableRequest, source: str) -> tuple[list[str], dict[str, list[str]]]:
    """The columns that tasks get, in which a category has one for each level; and the categories' levels."""
    everywhere = sorted({column for own in holders.values() for column in own["kinds"]})
    _check_names(request, everywhere)
    agreed: list[str] = []
    categories: dict[str, list[str]] = {}
    left_out: dict[ColumnKind, list[str]] = {}
    for column in [name for name in request.columns if name in everywhere] or everywhere:
        kind, levels = _settle_column(holders, column, request)
        if kind is ColumnKind.NUMBERS:
            agreed.append(column)
        elif levels:
            categories[column] = [level for level in levels if indicator(column, level) not in everywhere]
            agreed += (indicator(column, level) for level in categories[column])
        elif kind in _LEFT_OUT:
            left_out.setdefault(kind, []).append(column)
    _raise_objections(holders, [*agreed, *filter(None, [request.target])], source)
    for kind, columns in left_out.items():
        told = _LEFT_OUT[kind].format(sample(columns, 20))
        if {*columns} & {*request.columns, *request.categories}:
            raise UsageError(f"{told}. Do not ask for them, or write them as numbers or as fewer categories")
        logger.warning("%s", told)
    if not agreed:
        raise UsageError("the tables have no column of numbers or categories in common that can be used")
    if max(own["rows"] for own in holders.values()) * len(agreed) > MAX_EXPANDED_CELLS:
        raise UsageError(
            f"with a column for each level of {sample(list(categories))}, a site's table would have over "
            f"{MAX_EXPANDED_CELLS:,} cells; leave some out with --set exclude=A,B"
        )
    return agreed, categories


def _check_names(request: TableRequest, everywhere: list[str]) -> None:
    """Refuse options that name an unknown column: a misspelt name would leave a column in, or a code uncaught."""
    coded = [tidy(entry.rpartition(":")[0]) for entry in request.missing if ":" in entry]
    options = {
        "exclude": request.exclude,
        "categories": request.categories,
        "unchecked": request.unchecked,
        "missing": coded,
    }
    for option, names in options.items():
        unknown = [name for name in names if name not in (*everywhere, request.target, request.site)]
        if unknown:
            raise UsageError(f"{option}= names {unknown[0]!r}, which is none of the columns: {sample(everywhere, 20)}")


def _settle_column(holders: Surveys, column: str, request: TableRequest) -> tuple[ColumnKind | None, list[str]]:
    """What a column is over all sites, and its levels if it is a category. None if a warning has left it out."""
    kinds = _grouped({name: {"kind": own["kinds"].get(column, "absent")} for name, own in holders.items()}, "kind")
    if column in request.exclude:
        return ColumnKind.EXCLUDED, []
    if "absent" in kinds:
        logger.warning("the column %r is left out, since %s lacks it", column, sample(kinds["absent"]))
        return None, []
    # One site's word is enough, since another may have too few rows to tell.
    for kind in (ColumnKind.ID, ColumnKind.CODE):
        if kind in kinds:
            return kind, []
    if kinds.keys() == {ColumnKind.EMPTY}:
        logger.warning("the column %r is left out, since it is empty", column)
        return None, []
    if ColumnKind.EMPTY in kinds:
        logger.warning("the column %r is empty at %s", column, sample(kinds[ColumnKind.EMPTY]))
    held = {name: own["levels"][column] for name, own in holders.items() if column in own.get("levels", ())}
    levels = sorted({level for own in held.values() for level in own})
    worded = [name for kind in (ColumnKind.CATEGORY, ColumnKind.TEXT, ColumnKind.DATE) for name in kinds.get(kind, ())]
    # Grades such as 1, 2 and "3+" are plain numbers at a site that has no "3+".
    are_grades = any(map(_is_number, levels))
    if not worded or (ColumnKind.MIXED in kinds and not are_grades):
        return ColumnKind.NUMBERS, []
    if ColumnKind.NUMBERS in kinds and not are_grades:
        raise UsageError(
            f"the column {column!r} has text, not numbers, at {sample(worded)}; write it alike at every site, "
            f"or leave it out with --set exclude={column!r}"
        )
    if ColumnKind.DATE in kinds:
        return ColumnKind.DATE, []
    if ColumnKind.TEXT in kinds or len(levels) > 2 * MAX_LEVELS:
        return ColumnKind.TEXT, []
    _check_spelling(column, held, request)
    return ColumnKind.CATEGORY, levels


def _check_spelling(column: str, held: Mapping[str, Iterable[str]], request: TableRequest) -> None:
    if column in request.unchecked:
        return
    objection = spelling.objection(column, held, is_target=column == request.target)
    if objection:
        raise UsageError(objection)


def _raise_objections(holders: Surveys, columns: list[str], source: str) -> None:
    told = []
    for column in columns:
        found = {name: {"objection": own.get("objections", {}).get(column)} for name, own in holders.items()}
        told += _attributed(_grouped(found, "objection"), source)
    if told:
        raise UsageError("\n".join(told[:10]))


def _attributed(groups: Mapping[str, list[str]], source: str) -> list[str]:
    """Each text, with the sites that said it unless they all read one file."""
    return [f"{sample(names)}: {text}" if source == OWN else text for text, names in groups.items()]


def _classes(holders: Surveys, target: str, request: TableRequest) -> list[str]:
    held = {name: set(own["classes"]) for name, own in holders.items() if own["classes"]}
    classes = sorted(set().union(*held.values()))
    has_rare_classes = any(own.get("has_rare_classes") for own in holders.values())
    if len(classes) < 2 and has_rare_classes:
        raise UsageError(
            f"the target {target!r} needs two classes that have {request.min_cell} rows or more, and the names of "
            "rarer ones stay at their sites; merge those, or name the right column with --set target=NAME"
        )
    if len(classes) < 2:
        raise UsageError(f"the target {target!r} has one class only; name the right column with --set target=NAME")
    numbered = [name for name, own in held.items() if all(map(_is_number, own))]
    worded = [name for name, own in held.items() if not any(map(_is_number, own))]
    if numbered and worded:
        raise UsageError(
            f"the target {target!r} has numbers at {sample(numbered)} and words at {sample(worded)}; "
            "write the classes alike at every site"
        )
    _check_spelling(target, held, request)
    if has_rare_classes:
        logger.warning(
            "classes of %r that have fewer than %d rows in all are withheld, and their rows are left out; "
            "to use them, see that they are spelt right, or merge them",
            target,
            request.min_cell,
        )
    # Sites may lack classes, but this is also what "ill" beside "sick" looks like.
    lone = [one for one in classes if sum(one in own for own in held.values()) == 1]
    if len(held) > 1 and lone:
        logger.warning(
            "classes that are common at one site only, so check their spelling: %s", sample(list(map(repr, lone)))
        )
    return sorted(classes, key=float) if all(map(_is_number, classes)) else classes


def _is_number(label: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label))


def _grouped(surveys: Surveys, key: str) -> dict[str, list[str]]:
    """The clients that gave each answer."""
    groups: dict[str, list[str]] = {}
    for name, own in surveys.items():
        if own.get(key):
            groups.setdefault(own[key], []).append(name)
    return groups
