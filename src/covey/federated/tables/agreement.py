"""Each site says what its table holds, and the server settles the columns and classes from that."""

import logging
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from covey.core.errors import UsageError, sample
from covey.federated.tables.errors import TableError
from covey.federated.tables.shares import OWN, SAMPLE, Order, Share

logger = logging.getLogger("covey")

MAX_CLASSES = 100

Surveys: TypeAlias = Mapping[str, Mapping[str, Any]]  # by the client's name


def survey(share: Share, order: Order) -> dict[str, Any]:
    """All that leaves a site here: the names and kinds of its columns, its classes, and counts of its rows."""
    frame, target = share.frame, order.target
    labelled = frame.dropna(subset=target) if target else frame
    classes = sorted(set(labelled[target])) if target else []
    # Otherwise a wrong target would send a column of names or measurements to the server.
    if len(classes) > MAX_CLASSES or len(classes) > max(20, len(labelled) / 2):
        raise TableError(
            f"the target {target!r} has {len(classes):,} different values in {len(labelled):,} rows, too many for "
            "classes; name the column of classes with --set target=NAME"
        )
    kinds = {
        name: "empty" if column.isna().all() else "numbers" if column.dtype == float else "text"
        for name, column in labelled.items()
        if name not in (target, order.site)
    }
    counts = {"rows": len(labelled), "unlabelled": len(frame) - len(labelled)}
    return {"kinds": kinds, "classes": classes, "note": share.note, **counts}


def settle(surveys: Surveys, order: Order) -> dict[str, Any]:
    source = _source(surveys, order)
    if problems := _grouped(surveys, "problem"):
        told = [f"{sample(names)}: {text}" if source == OWN else text for text, names in problems.items()]
        raise UsageError("\n".join(told[:10]))
    for note, names in _grouped(surveys, "note").items():
        logger.warning("%s", f"{sample(names)}: {note}" if source == OWN else note)
    if unlabelled := [f"{own['unlabelled']:,} at {name}" for name, own in surveys.items() if own["unlabelled"]]:
        logger.warning("rows with nothing in the column %r are left out: %s", order.target, sample(unlabelled))
    holders = {name: own for name, own in surveys.items() if own["rows"]}
    if not holders:
        raise UsageError("no client has any rows" + (f" with a value in {order.target!r}" if unlabelled else ""))
    if idle := [name for name in surveys if name not in holders]:
        logger.warning("no rows are held by %s", sample(idle))
    return {
        "columns": _columns(holders, order),
        "target": order.target,
        "classes": _classes(holders, order.target) if order.target else [],
        "rows": {name: own["rows"] for name, own in holders.items()},
        "source": source,
    }


def _source(surveys: Surveys, order: Order) -> str:
    sources = _grouped(surveys, "source")
    if len(sources) > 1:
        lacking = [name for name in surveys if name not in sources.get(OWN, ())]
        raise UsageError(
            f"no table was given to {sample(lacking)}, though other clients have their own; start each node with "
            "--config data=FILE, or give each site its data in the --sites file"
        )
    if OWN in sources and order.data:
        logger.warning("every client has its own table, so %s is not used", order.data)
    if SAMPLE in sources:
        logger.warning("using the app's sample table; give yours with --set data=FILE, or a node's --config data=FILE")
    return next(iter(sources))


def _columns(holders: Surveys, order: Order) -> list[str]:
    agreed, texts = [], []
    everywhere = sorted({column for own in holders.values() for column in own["kinds"]})
    for column in [name for name in order.columns if name in everywhere] or everywhere:
        kinds = _grouped({name: {"kind": own["kinds"].get(column, "absent")} for name, own in holders.items()}, "kind")
        if "text" in kinds and ("numbers" in kinds or order.columns):
            raise UsageError(
                f"the column {column!r} has text, not numbers, at {sample(kinds['text'])}; write it as plain numbers, "
                "or name the columns to use with --set columns=A,B"
            )
        if "text" in kinds:
            texts.append(column)
        elif "absent" in kinds:
            logger.warning("the column %r is left out, since %s lacks it", column, sample(kinds["absent"]))
        elif "numbers" not in kinds:
            logger.warning("the column %r is left out, since it is empty", column)
        else:
            agreed.append(column)
            if "empty" in kinds:
                logger.warning("the column %r is empty at %s", column, sample(kinds["empty"]))
    if texts:
        logger.warning("columns of text are left out: %s", sample(texts, 20))
    if not agreed:
        raise UsageError("the tables have no column of numbers in common; give their columns the same names")
    return agreed


def _classes(holders: Surveys, target: str) -> list[str]:
    held = {name: set(own["classes"]) for name, own in holders.items()}
    classes = sorted(set().union(*held.values()))
    if len(classes) < 2:
        raise UsageError(f"the target {target!r} has one class only; name the right column with --set target=NAME")
    numbered = [name for name, own in held.items() if all(map(_is_number, own))]
    worded = [name for name, own in held.items() if not any(map(_is_number, own))]
    if numbered and worded:
        raise UsageError(
            f"the target {target!r} has numbers at {sample(numbered)} and words at {sample(worded)}; "
            "write the classes alike at every site"
        )
    # Sites may lack classes, but this is also what "y" beside "yes" looks like.
    if len(held) > 1 and (lone := [one for one in classes if sum(one in own for own in held.values()) == 1]):
        logger.warning("classes that only one site has, so check their spelling: %s", sample(list(map(repr, lone))))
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
