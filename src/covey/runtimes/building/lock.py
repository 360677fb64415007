"""Resolving a recipe's packages, and those that Covey needs beside them, to exact files."""

import platform
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from covey.core.errors import UsageError
from covey.runtimes import requirements, uv
from covey.runtimes.catalogue import Recipe
from covey.runtimes.launcher import Launcher

# Only a coordinator or a node uses these. With the rest, `run` and `launch` work inside a runtime.
_LEFT_OUT = {"alembic", "fastapi", "httptools", "jeepney", "prometheus-client", "sqlalchemy", "uv", "uvicorn", "uvloop"}
_LEFT_OUT |= {"webencodings"}  # for the files that go with a job to a coordinator


def ours() -> list[str]:
    needs = [line for line in requirements.of_covey() if not Requirement(line).marker]
    return sorted({line for line in needs if requirements.name_of(line) not in _LEFT_OUT})


def target(python: str) -> list[str]:
    """Wheels alone, so that what is installed does not depend on this machine's compilers or its Python."""
    return [f"--python-version={python}", f"--python-platform={platform.machine()}-manylinux_2_28"]


def resolve(recipe: Recipe, scratch: Path) -> list[str]:
    options = [*target(recipe.python), "--only-binary=:all:", "--generate-hashes", "--output-file=pylock.toml"]
    uv.run_on([*recipe.packages, *ours()], ["pip", "compile", "--quiet", *options], "resolve", scratch, Launcher())
    packages = tomllib.loads((scratch / "pylock.toml").read_text("utf-8"))["packages"]
    versions = {package["name"]: package["version"] for package in packages}
    if mismatch := framework_mismatch(recipe, versions):
        raise UsageError(f"{recipe.name}.toml: packages: {mismatch}")
    return [
        " --hash=sha256:".join([f"{one['name']}=={one['version']}", *(w["hashes"]["sha256"] for w in one["wheels"])])
        for one in packages
    ]


def framework_mismatch(recipe: Recipe, versions: dict[str, str]) -> str | None:
    found = [versions[name] for name in recipe.distributions if name in versions]
    if found and SpecifierSet(f"=={recipe.version}.*").contains(found[0], prereleases=True):
        return None
    return f"{recipe.distributions[0]} is {found[0] if found else 'missing'}, and the version is to be {recipe.version}"
