"""The names under which files come back that a job has written above its working folder: `_up` stands for `..`."""

import re

ABOVE = "_up"
_LOOKS_ABOVE = re.compile(f"{ABOVE}_*")  # a file that is really called so gets one more underscore


def name_of(path: str) -> str:
    """The output's name for a normalised path from the working folder, such as `../save/model.pt`."""
    parts = path.split("/")
    levels = parts.count("..")
    first = [part + "_" * bool(_LOOKS_ABOVE.fullmatch(part)) for part in parts[levels : levels + 1]]
    return "/".join([*[ABOVE] * levels, *first, *parts[levels + 1 :]])


def path_of(name: str) -> str:
    """The reverse of `name_of`."""
    parts = name.split("/")
    levels = next((index for index, part in enumerate(parts) if part != ABOVE), len(parts))
    first = [part[:-1] if _LOOKS_ABOVE.fullmatch(part) else part for part in parts[levels : levels + 1]]
    return "/".join([*[".."] * levels, *first, *parts[levels + 1 :]])
