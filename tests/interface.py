"""The public interface as the code has it, and as `interface.txt` lists it. Run this to rewrite the list.

Each is a mapping from a section to its entries, and from an entry to its parts: parameters, flags or fields.
"""

import dataclasses
import dis
import importlib.util
import inspect
import itertools
import re
import sys
from pathlib import Path

LISTING = Path(__file__).with_suffix(".txt")
HEADING = "# What Covey has promised to keep. `python -m tests.interface` rewrites it; see CONTRIBUTING.md.\n"
REQUIRED = " (required)"
# Only Covey's own processes call these, so they may change with any release.
INTERNAL_ROUTES = re.compile(r"\w+ /v1/(agent|leader)/|POST /v1/nodes$|GET /v1/resumable")
# Users are given objects of these classes, and never make one.
GIVEN = {
    "covey.federated": [
        "run.Run",
        "aggregate.gathered.Gathered",
        "lifecycle.runner.Outcome",
        "task.Task",
        "strategies.strategy.Round",
        "transforms.chain.TransformContext",
    ],
    "covey.elastic": ["training.data.batches.Batch"],
}
# Through these members Covey's own parts use an option. No page names them, and they are not promised.
WORKINGS = {
    "Transform": {"from_value", "to_value"},
    "TransformContext": {"arguments", "like", "origin", "relative", "terms"},
    "Summation": {"finish", "partial", "python_int", "total", "weighted", "wraps"},
    "Robust": {"fewest"},
    "CentralDP": {"deviations"},
    "Gathered": {"of"},
}


def of_module(name):
    module = importlib.import_module(name)
    things = {export: getattr(module, export) for export in sorted(module.__all__)}
    places = (f"{name}.{path}".rpartition(".") for path in GIVEN.get(name, ()))
    given = {kind: getattr(importlib.import_module(home), kind) for home, _, kind in places}
    entries = {"__all__": list(things)}
    for export, thing in sorted((things | given).items()):
        is_plain_error = getattr(thing, "__init__", None) is Exception.__init__  # which has no signature
        if export not in given and not is_plain_error and (inspect.isclass(thing) or inspect.isfunction(thing)):
            entries[f"{export}()"] = _parameters(thing)
        if inspect.isclass(thing):
            entries |= _members(export, thing, [base for base in thing.__mro__[1:] if base in things.values()])
    return entries


def _members(name, kind, public_bases):
    """A method that it has from a public base is spelt out under that base alone."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("covey.")]
    members = {member for base in ours for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for base in (base for base in ours if "__init__" in vars(base)):
        members |= {step.argval for step in dis.get_instructions(base.__init__) if step.opname == "STORE_ATTR"}
    members -= {member for base in ours for member in WORKINGS.get(base.__name__, ())}
    attributes, methods = [], {}
    for member in sorted(member for member in members if not member.startswith("_")):
        thing = getattr(kind, member, None)
        if not (inspect.isroutine(thing) and callable(thing)):
            attributes.append(member)
        elif base := next((base for base in public_bases if vars(base).get(member) is thing), None):
            attributes.append(f"{member}() of {base.__name__}")
        else:
            methods[f"{name}.{member}()"] = _parameters(thing)
    return ({name: attributes} if attributes else {}) | methods


def _parameters(function):
    """Without annotations, whose spelling differs between versions of Python and NumPy."""
    parts, is_starred = [], False
    for one in inspect.signature(function).parameters.values():
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        parts += ["*"] * (one.kind is one.KEYWORD_ONLY and not is_starred)
        is_starred |= one.kind in (one.KEYWORD_ONLY, one.VAR_POSITIONAL)
        default = "" if one.default is one.empty else f"={one.default!r}".replace(", ", ",")
        parts += [f"{stars}{one.name}{default}"] * (one.name != "self")
    return parts


def of_jobs():
    from covey.jobs.options import SubmitOptions

    return of_module("covey.jobs") | {"options of submit": list(SubmitOptions.__annotations__)}


def of_commands():
    import typer.main

    from covey.cli import cli

    def walk(name, command):
        yield name, [part for parameter in command.params for part in _spellings(parameter)]
        context = command.context_class(command)
        for verb in sorted(command.list_commands(context)) if hasattr(command, "list_commands") else ():
            yield from walk(f"{name} {verb}", command.get_command(context, verb))

    return dict(walk("covey", typer.main.get_command(cli)))


def _spellings(parameter):
    if parameter.param_type_name == "argument":
        return ["ARGUMENT" + REQUIRED * parameter.required]
    first, *others = parameter.opts
    default = "" if parameter.default is None or parameter.is_flag or parameter.required else f"={parameter.default}"
    choices = [f"{first} {choice}" for choice in getattr(parameter.type, "choices", ())]
    variables = [f"${parameter.envvar}"] * bool(parameter.envvar)
    return [first + default + REQUIRED * parameter.required, *others, *parameter.secondary_opts, *choices, *variables]


def of_routes():
    from covey.coordinator.api import application

    schema = application.build(None, offers_own_ca=False).openapi()

    def fields(shape):
        """The outermost, each with whether it is required."""
        if reference := shape.get("$ref"):
            return fields(schema["components"]["schemas"][reference.rpartition("/")[2]])
        inner = [*shape.get("anyOf", ()), *shape.get("oneOf", ()), *filter(None, [shape.get("items")])]
        own = {name: name in shape.get("required", ()) for name in shape.get("properties", ())}
        return own | {name: False for one in inner for name in fields(one)}

    def fields_in(message):
        return fields(message.get("content", {}).get("application/json", {}).get("schema", {}))

    entries = {}
    for path, operations in sorted(schema["paths"].items()):
        for method, operation in sorted(operations.items()) if path.startswith("/v1/") else ():
            if INTERNAL_ROUTES.match(f"{method.upper()} {path}"):
                continue
            query = [one for one in operation.get("parameters", ()) if one["in"] != "path"]
            status, answer = min(operation["responses"].items())
            entries[f"{method.upper()} {path}"] = [
                *(f"?{one['name']}" + REQUIRED * one["required"] for one in query),
                *(name + REQUIRED * needed for name, needed in fields_in(operation.get("requestBody", {})).items()),
                f"gives {status}",
                *(f".{name}" for name in fields_in(answer)),
            ]
    return entries


def of_words():
    from covey.protocol import states

    return {
        "states": list(map(str, states.JobState)),
        "kinds": list(map(str, states.JobKind)),
        "files of a federated run": [states.MODEL, states.METRICS, states.TIMELINE, states.REPORT],
        "folders of other jobs": list(states.KEPT_FOLDERS),
    }


def of_entry_points():
    """What stored bundles call."""
    from covey.flower import adapt

    return {"covey.flower.adapt()": _parameters(adapt)}


SECTIONS = {
    "covey.federated": lambda: of_module("covey.federated"),
    "covey.federated.partition": lambda: of_module("covey.federated.partition"),
    "covey.elastic": lambda: of_module("covey.elastic"),
    "covey.jobs": of_jobs,
    "commands": of_commands,
    "routes": of_routes,
    "words": of_words,
    "entry points": of_entry_points,
}


def compare(listed, found):
    """What would break a program written against the listed entries, and what has only been added."""
    broken = [f"{entry} is gone" for entry in listed if entry not in found]
    added = [entry for entry in found if entry not in listed]
    for entry in filter(found.__contains__, listed):
        before, now = _promises(entry, listed[entry]), _promises(entry, found[entry])
        eased = {part for part in before if part.endswith(REQUIRED) and _named(part) in map(_named, now)}
        broken += [f"{entry} no longer has {part}" for part in before if part not in now and part not in eased]
        for part in (part for part in now if part not in before):
            is_required = part.endswith(REQUIRED) or (entry.endswith("()") and not re.search(r"^\*|=", part))
            (broken if is_required else added).append(f"{entry} {'now needs' if is_required else 'has'} {part}")
    return broken, added


def _named(part):
    return part.removesuffix(REQUIRED).partition("=")[0]


def _promises(entry, parts):
    positional = list(itertools.takewhile(lambda part: part[0] != "*", parts)) if entry.endswith("()") else []
    placed = [f"{part} in place {place}" for place, part in enumerate(positional, 1)]
    return placed + [part for part in parts[len(positional) :] if part != "*"]


def read():
    sections = {}
    for line in re.sub(r"\n +", " ", LISTING.read_text()).splitlines():
        if line.startswith("["):
            entries = sections[line.strip("[]")] = {}
        elif line and not line.startswith("#"):
            entry, _, parts = line.partition(": ")
            entries[entry] = parts.split(", ") if parts else []
    return sections


def write(sections):
    lines = [HEADING]
    for section, entries in sections.items():
        lines.append(f"[{section}]")
        for entry, parts in entries.items():
            lines.append(entry + ":" * bool(parts))
            for part in parts:
                lines += ["   "] * (len(lines[-1]) + len(part) > 118)
                lines[-1] += f" {part},"
            lines[-1] = lines[-1].removesuffix(",")
        lines.append("")
    LISTING.write_text("\n".join(lines))


def main():
    sections = read()
    for section, describe in SECTIONS.items():
        if section == "covey.elastic" and not importlib.util.find_spec("torch"):
            print("covey.elastic needs torch, so its entries stay as they are")
            continue
        broken, _ = compare(sections.get(section, {}), found := describe())
        if broken and "--unreleased" not in sys.argv:
            sys.exit("\n".join([*broken, "Nothing is written. If none of that was ever released, add --unreleased."]))
        sections[section] = found
    write({section: sections[section] for section in SECTIONS if section in sections})


if __name__ == "__main__":
    main()
