import os
import stat

from covey.node.replicas.job_files.overwrites import GUARD
from covey.runtimes.execution import environment, own_copy
from covey.runtimes.execution.command_runner import CommandRunner


def test_each_image_is_lent_one_copy_that_any_user_can_read_until_covey_changes(tmp_path, monkeypatch):
    compiled = []

    def lend(image):
        return environment.covey_for(image, compiled.append, tmp_path, CommandRunner())

    umask = os.umask(0o077)
    try:
        source = lend("one")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (source, *source.rglob("*"))} == {0o755, 0o644}
    assert (source / own_copy.inside_image(GUARD).relative_to(own_copy.IMAGE_SOURCE) / "sitecustomize.py").is_file()
    assert (lend("one"), compiled) == (source, [source])
    other = lend("other")
    monkeypatch.setattr(own_copy, "digest", lambda: "after an upgrade")
    assert len({source, other, lend("one")}) == len(compiled) == 3
