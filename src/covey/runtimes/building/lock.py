"""Resolving a recipe's packages, and those that Covey needs beside them, to exact files."""

import platform
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from covey.core.errors import UsageError
from covey.runtimes.catalogue import Recipe
from covey.runtimes.execution import requirements, uv
from covey.runtimes.execution.command_runner import CommandRunner

# Only a coordinator or a node uses these. With the rest, `run` and `launch` work inside a runtime.
_LEFT_OUT = {"alembic", "fastapi", "httptools", "jeepney", "prometheus-client", "sqlalchemy", "uv", "uvicorn", "uvloop"}
_LEFT_OUT |= {"webencodings"}  # for the files that go with a job to a coordinator


def ours() -> list[str]:
    """The requirements that Covey itself has inside a runtime."""
    needs = [line for line in requirements.of_covey() if not Requirement(line).marker]
    return sorted({line for line in needs if requirements.name_of(line) not in _LEFT_OUT})


def target(python: str) -> list[str]:
    """uv's options for the runtime's Python and platform, so that the result does not depend on this machine's."""
    return [f"--python-version={python}", f"--python-platform={platform.machine()}-manylinux_2_28"]


def resolve(recipe: Recipe, scratch: Path) -> list[str]:
    """Resolve a recipe to a lock, with one line `name==version --hash=...` for each package.

    It takes wheels alone, so that what is installed does not depend on this machine's compilers.
    """
    options = [*target(recipe.python), "--only-binary=:all:", "--generate-hashes", "--output-file=pylock.toml"]
    uv.run_on([*recipe.packages, *ours()], ["pip", "compile", "--quiet", *options], "resolve", scratch, CommandRunner())
    packages = tomllib.loads((scratch / "pylock.toml").read_text("utf-8"))["packages"]
    versions = {package["name"]: package["version"] for package in packages}
    mismatch = framework_mismatch(recipe, versions)
    if mismatch:
        raise UsageError(f"{recipe.name}.toml: packages: {mismatch}")
    return [
        " --hash=sha256:".join([f"{one['name']}=={one['version']}", *(w["hashes"]["sha256"] for w in one["wheels"])])
        for one in packages
    ]


def framework_mismatch(recipe: Recipe, versions: dict[str, str]) -> str | None:
    """A message if the packages lack the recipe's framework at its version, and otherwise None."""
    found = [versions[name] for name in recipe.distributions if name in versions]
    if found and SpecifierSet(f"=={recipe.version}.*").contains(found[0], prereleases=True):
        return None
    return f"{recipe.distributions[0]} is {found[0] if found else 'missing'}, and the version is to be {recipe.version}"
