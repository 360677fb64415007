"""An image's files, laid out on this machine. The build itself then needs no network, and sees no index's password."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from covey.runtimes.building import lock as locking
from covey.runtimes.building.metadata import BILL, bill_of_materials
from covey.runtimes.execution import own_copy, uv
from covey.runtimes.execution.command_runner import CommandRunner
from covey.runtimes.execution.environment import NOT_COMPILED
from covey.runtimes.execution.execution_environment import IMAGE_USER
from covey.runtimes.execution.own_copy import IMAGE_ROOT, IMAGE_SOURCE

_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'{3}exec' .*\n' '{3}|.*python.*)\n")  # the first is for a long path
# Compiled now, as its user may not write there, and would compile the framework at every start.
_FINISH = """
import compileall, os, re, sys, venv
os.unlink(__file__)
found = "%d.%d" % sys.version_info[:2]
if found != "{python}":
    sys.exit("the base image has Python %s, and the runtime is for {python}" % found)
venv.create("{root}/venv", symlinks=True)
compileall.compile_dir("{root}", quiet=2, workers=0, rx=re.compile("{not_compiled}"))
"""
_CONTAINERFILE = """ARG BASE
FROM $BASE
USER 0:0
COPY root {root}
RUN ["python3", "-I", "{root}/finish.py"]
ENV PATH={root}/venv/bin:$PATH HOME=/tmp USER=covey
USER {user}
WORKDIR /tmp
ENTRYPOINT []
CMD ["python"]
"""


def lay_out(context: Path, python: str, lock: Sequence[str], labels: Mapping[str, str]) -> None:
    """Fill `context` with a Containerfile and all that it copies: the packages, Covey, the lock and the bill."""
    root = context / "root"
    packages = root / f"venv/lib/python{python}/site-packages"
    install = ["pip", "install", f"--target={packages}", "--link-mode=copy", *locking.target(python), *uv.EXACTLY]
    uv.run_on(lock, install, "install", context, CommandRunner())
    (packages / ".lock").unlink(missing_ok=True)
    (packages / "covey.pth").write_text(f"{IMAGE_SOURCE}\n")
    _move_scripts(packages / "bin", root / "venv/bin")
    own_copy.copy_to(root / IMAGE_SOURCE.name)  # for when something other than Covey starts the image
    (root / "lock.txt").write_text("".join(f"{line}\n" for line in lock))
    (root / BILL).write_text(json.dumps(bill_of_materials(labels, lock), indent=1))
    (root / "finish.py").write_text(_FINISH.format(python=python, root=IMAGE_ROOT, not_compiled=NOT_COMPILED))
    for path in (root, *root.rglob("*")):  # whatever our umask
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    (context / "Containerfile").write_text(_CONTAINERFILE.format(root=IMAGE_ROOT, user=IMAGE_USER))


def _move_scripts(source: Path, target: Path) -> None:
    source.mkdir(exist_ok=True)
    source.rename(target)
    for script in filter(Path.is_file, target.iterdir()):
        script.write_bytes(_SHEBANG.sub(os.fsencode(f"#!{IMAGE_ROOT}/venv/bin/python\n"), script.read_bytes()))
