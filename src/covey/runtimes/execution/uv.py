"""Running uv, with this machine's package index."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from covey.core.errors import CoveyError, UsageError, sample
from covey.core.process.supervisor import describe_exit
from covey.core.process.variables import advice_on, advice_on_missing, inherited, inherited_secrets, withheld
from covey.core.secrets.redaction import Redactor
from covey.core.storage.files import DISK_FULL_ERRNOS
from covey.runtimes.execution import tools
from covey.runtimes.execution.command_runner import CommandRunner

EXACTLY = ["--no-deps", "--require-hashes", "--only-binary=:all:"]  # to install a lock

# A marker that is never true keeps uv from fetching Covey even when a dependency asks for it.
_OVERRIDES = "covey; sys_platform == 'never'\n"
_OWN_INDEX = {"UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"}


def run_on(
    wanted: Sequence[str],
    arguments: list[str],
    verb: str,
    folder: Path,
    runner: CommandRunner,
    shared: Sequence[int] = (),
) -> None:
    """As `run`, with these requirements as uv's input."""
    (folder / "wanted.txt").write_text("".join(f"{' '.join(line.split())}\n" for line in wanted), "utf-8")
    (folder / "overrides.txt").write_text(_OVERRIDES)
    sources = ["wanted.txt"] if "compile" in arguments else ["--requirement=wanted.txt"]
    sources += [] if "--no-deps" in arguments else ["--overrides=overrides.txt"]
    variant = re.search(r"^torch *(?:\[.*\] *)?== *[\d.*]+\+(\w+)", "\n".join(wanted), re.MULTILINE | re.IGNORECASE)
    if variant and not _variables().keys() & _OWN_INDEX:  # only PyTorch's own index has those
        sources.append(f"--torch-backend={variant[1]}")
    names = sample([line.partition(" --hash")[0] for line in wanted])
    run([*arguments, *sources], f"{verb} {names}", folder, runner, shared)


def run(arguments: list[str], task: str, folder: Path, runner: CommandRunner, shared: Sequence[int] = ()) -> None:
    """Run uv in `folder`, and raise `UsageError` if it fails, or `OSError` for a full disk.

    uv holds the `shared` locks too, so that if we are killed the next builder waits until it is gone.
    """
    argv = [program(), "--no-config", "--no-python-downloads", "--no-progress", "--color=never", *arguments]
    with tools.memory_output() as output:
        status = runner.run(argv, env=_variables(), cwd=folder, output=output.fileno(), pass_fds=shared)
        said = Redactor(inherited_secrets()).whole(tools.text_of(output))
    runner.check()
    if status:
        for number in DISK_FULL_ERRNOS:
            if f"(os error {number})" in said or f"[Errno {number}]" in said:
                raise OSError(number, f"{os.strerror(number)} while installing the app's dependencies")
        logins = [name for name in withheld() if name.startswith("UV_INDEX_")]
        raise UsageError(
            f"could not {task}; check the dependencies and this machine's package index. "
            f"uv {describe_exit(status)}:\n{tools.last_lines(said)}{advice_on(logins) or advice_on_missing(said)}"
        )


def program() -> str:
    """The path of the uv that is installed with Covey."""
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise CoveyError("the app declares dependencies, and uv is missing here; run: pip install uv") from None


def _variables() -> dict[str, str]:
    """The variables for uv. uv does not read pip's settings, and those are how most machines name their mirror."""
    variables = inherited()
    index = variables.get("PIP_INDEX_URL")
    if index and not variables.keys() & {"UV_DEFAULT_INDEX", "UV_INDEX_URL"}:
        variables["UV_DEFAULT_INDEX"] = index
    links = variables.get("PIP_FIND_LINKS", "").split()
    if links:
        # pip passes over a folder that is missing, where uv fails.
        found = [link if "://" in link else str(Path(link).absolute()) for link in links]
        found = [link for link in found if "://" in link or Path(link).exists()]
        if found:
            variables.setdefault("UV_FIND_LINKS", ",".join(found))
    return variables
