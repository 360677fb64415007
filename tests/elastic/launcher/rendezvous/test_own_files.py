"""A script's own checkpoints, with one command on each node."""

import re
import sys

import pytest

from tests.conftest import Command
from tests.elastic.launcher.rendezvous.test_per_node import KEY, ended, nodes  # noqa: F401
from tests.elastic.launcher.test_files import tree
from tests.elastic.launcher.test_unchanged import TRAINER

# Rank 0 saves and fails. At the next start each rank says what it goes on from.
RESUMING = """
import pathlib
path = pathlib.Path(sys.argv[2])
print("from", path.read_text() if path.exists() else "nothing", flush=True)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if os.environ["RANK"] == "0":
        path.write_text("seven")
        sys.exit(1)
    time.sleep(60)
"""
BUSY = """
import pathlib, shutil, subprocess
rank, write = os.environ["RANK"], lambda name, text: pathlib.Path(name).write_text(text)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    write("features.json", rank)
    if rank == "1":
        write("../written", "")
        time.sleep(60)
    for name in ("draft/inner", ".cache", "old"):
        os.makedirs(name)
        write(name + "/part", "new")
    os.rename("draft", "checkpoint-1")
    os.symlink("checkpoint-1", "latest")
    write("snapshot.pt", "seven")
    write(".env", "secret")
    os.makedirs("patients", exist_ok=True)
    open("patients/rows", "r+").close()
    subprocess.run(["touch", "by-another-program"])
    while not os.path.exists("../written"):
        time.sleep(0.02)
    sys.exit(1)
print("from", open("snapshot.pt").read(), open("latest/inner/part").read(), open("features.json").read(), flush=True)
if rank == "0":
    shutil.rmtree("old")
    write("last.ckpt", "eight")
"""


def both(nodes, *words, disks="ab", **options):  # noqa: F811
    return [nodes.ranked(disk, rank, "--max-restarts=1", *words, **options) for rank, disk in enumerate(disks)]


def test_with_a_key_nodes_get_what_the_script_wrote_and_nothing_else_and_lose_nothing(nodes):  # noqa: F811
    a, b = nodes.folder / "a", nodes.folder / "b"
    (a / "patients").mkdir(parents=True)
    (a / "patients/rows").write_text("private")
    b.mkdir()
    (b / "snapshot.pt").write_text("of an earlier job")
    for rank, command in enumerate(both(nodes, "show.py", BUSY, env=KEY)):
        assert f"from seven new {rank}" in ended(command)[0]
    assert not {"patients", ".env", ".cache", "by-another-program", "old", "draft"} & tree(b).keys()
    assert (b / "last.ckpt").read_text() == "eight"
    assert [path.read_text() for path in b.glob("runs/*/replaced/*/work/*")] == ["of an earlier job"]
    assert not (a / "runs").exists()


@pytest.mark.parametrize(("disks", "path", "env"), [("aa", "snapshot.pt", KEY), ("ab", "../shared.pt", {})])
def test_a_folder_that_the_nodes_share_is_left_as_it_is(nodes, disks, path, env):  # noqa: F811
    for command in both(nodes, "show.py", RESUMING, path, disks=disks, env=env):
        stdout, stderr = ended(command)
        assert "from seven" in stdout
        assert "on other nodes" not in stderr
    assert not (nodes.folder / "a/runs").exists()


@pytest.mark.parametrize("path", ["snapshot.pt", "progress.json"])
def test_with_no_key_no_rank_goes_on_from_what_another_node_lacks(nodes, path):  # noqa: F811
    for command in both(nodes, "show.py", RESUMING, path):
        stdout, stderr = ended(command, 1)
        assert re.search(f"about to read '{path}', but .*node 1. lacks it", stderr)
        assert "from seven" not in stdout


@pytest.mark.parametrize(("disk", "env"), [("a", KEY), ("b", {})])
def test_an_earlier_jobs_checkpoint_on_one_node_is_refused_unless_that_is_meant(nodes, disk, env):  # noqa: F811
    (nodes.folder / disk).mkdir()
    (nodes.folder / disk / "last.ckpt").write_text("old")
    words = ["show.py", "os.path.exists('last.ckpt') and open('last.ckpt')"]
    for command in both(nodes, *words, env=env):
        assert "about to read 'last.ckpt'" in ended(command, 1)[1]
    for command in both(nodes, "--rdzv-conf=check_checkpoints=false", *words, env=env):
        ended(command)


def test_a_program_is_not_restarted_while_a_node_lacks_its_checkpoint(nodes):  # noqa: F811
    for command in both(nodes, "--no-python", sys.executable, "show.py", RESUMING, "snapshot.pt"):
        assert "(node 1) lacks 'snapshot.pt'" in ended(command, 1)[1]


@pytest.mark.services
def test_a_trainer_resumes_and_loads_its_best_model_with_no_shared_folder(nodes):  # noqa: F811
    commands = both(nodes, Command(nodes.folder).write("train.py", TRAINER), env=KEY)
    said = ["".join(command.communicate(timeout=120)) for command in commands]
    assert [command.returncode for command in commands] == [0, 0], said
    first, second = re.findall(r"one of 2, from out/checkpoint-20, has (\S+)", "".join(said))
    assert first == second
    assert float(first) == pytest.approx(2.2, abs=0.2)
    assert tree(nodes.folder / "a/out") == tree(nodes.folder / "b/out")
