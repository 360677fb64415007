"""A script's own files on several nodes, each of which has a folder of its own."""

import os
import random
import shutil
import zipfile
from itertools import product

import pytest

from covey.core.errors import CoveyError
from covey.elastic.launcher.files.index import FileIndex
from covey.elastic.launcher.files.planning import FilePlanner
from covey.elastic.messages.files import EntryKind, FileSharingSetup, FilesListed, SharingRound
from tests.cluster import SHORT_TIMEOUTS
from tests.elastic.launcher.test_nodes import join, launch
from tests.processes import wait_until


class Nodes:
    """Real folders, indexes and a planner, with a plain copy in place of the connections."""

    def __init__(self, folder, count):
        self.folders, self.indexes, self._scratch = [], [], folder
        for _ in range(count):
            self.add()

    def add(self):
        """Add a node, which begins a new generation."""
        work = self._scratch / str(len(self.folders))
        work.mkdir()
        self.indexes.append(FileIndex(FileSharingSetup({"work": work}, {}, self._scratch), work.name))
        self.folders.append(work)
        self._answers = []
        self._planner = FilePlanner([one.name for one in self.folders], self._answers.append)
        for index in self.indexes:
            index.send_all()
        return work

    def share(self, barrier=0):
        round = SharingRound(0, barrier)
        for number, index in enumerate(self.indexes):
            index.refresh()
            news = [index.versions[index.unsent.pop()] for _ in range(len(index.unsent))]
            self._planner.hear(number, FilesListed(round, news, True))
        plan = self._answers.pop().chosen
        for index in self.indexes:
            fetched = {}
            for one in plan:
                if one.version.kind is EntryKind.FILE and index.versions.get(one.version.name) != one.version:
                    fetched[one.version.name] = self._scratch / f"fetched-{len(fetched)}"
                    shutil.copy(self.indexes[one.holder].path_of(one.version.name), fetched[one.version.name])
            index.install([one.version for one in plan], fetched)
        return plan


def tree(folder):
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }


def change(folder, seed):
    """Do one random thing that a script might. Times are anywhere, as if by clocks that disagree."""
    rng = random.Random(seed)
    path = folder.joinpath(*rng.choices("ab", k=rng.randint(1, 3)))
    action = rng.choice(["write", "write", "folder", "link", "delete", "move"])
    if any(one.is_file() or one.is_symlink() for one in path.parents):
        return
    if action == "move":
        if path.exists() and not os.path.lexists(path.with_name("moved")):
            path.rename(path.with_name("moved"))
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif action != "write" or path.is_symlink():
        path.unlink(missing_ok=True)
    if action != "delete":
        (path if action == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
    if action == "write":
        path.write_bytes(rng.randbytes(4))
        os.utime(path, ns=(0, rng.randrange(10**18)))
    if action == "link":
        path.symlink_to("elsewhere")


@pytest.mark.parametrize(("seed", "is_watched"), list(product(range(3), (True, False))))
def test_nodes_that_take_turns_have_what_a_shared_folder_would(tmp_path, seed, is_watched):
    rng, nodes, shared = random.Random(seed), Nodes(tmp_path, 2), tmp_path / "shared"
    shared.mkdir()
    for turn in range(60):
        writer = rng.randrange(len(nodes.folders))
        nodes.indexes[writer].watch.is_complete = is_watched
        for one in [rng.random() for _ in range(rng.randrange(4))]:
            change(nodes.folders[writer], one)
            change(shared, one)
        if turn == 30:
            nodes.add()
        nodes.share(barrier=rng.randrange(2) * (turn != 30))
        assert [tree(folder) for folder in nodes.folders] == [tree(shared)] * len(nodes.folders)
    nodes.share()
    assert not nodes.share()


def test_what_several_nodes_write_is_left_alone_at_a_barrier_and_the_newest_counts_at_a_start(tmp_path):
    nodes = Nodes(tmp_path, 2)
    for number, folder in enumerate(nodes.folders):
        for name in ("snapshot.pkl", "train.log"):
            (folder / name).write_text(str(number))
            os.utime(folder / name, (number, number + 1))
    with (nodes.folders[0] / "open.bin").open("w"):
        nodes.share(barrier=1)
        assert tree(nodes.folders[1]) == {"snapshot.pkl": b"1", "train.log": b"1"}
    nodes.share()
    assert tree(nodes.folders[0]) == {"snapshot.pkl": b"1", "train.log": b"0", "open.bin": b""}
    assert tree(nodes.folders[1]) == {"snapshot.pkl": b"1", "train.log": b"1", "open.bin": b""}


def test_a_torn_checkpoint_gives_way_to_a_whole_one(tmp_path):
    nodes = Nodes(tmp_path, 2)
    path = nodes.folders[0] / "snapshot.pt"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "weights")
    whole = path.read_bytes()
    nodes.share(barrier=1)
    path.write_bytes(whole[:30])
    nodes.share()
    assert [tree(folder) for folder in nodes.folders] == [{"snapshot.pt": whole}] * 2


def test_a_checkpoint_that_all_once_wrote_is_shared_when_one_writes_it_again(tmp_path):
    nodes = Nodes(tmp_path, 2)
    for folder in nodes.folders:
        for name in ("best.pkl", "train.log"):
            (folder / name).write_text(folder.name)
    nodes.share(barrier=1)
    for name in ("best.pkl", "train.log"):
        (nodes.folders[0] / name).write_text("better")
    nodes.share(barrier=2)
    assert tree(nodes.folders[1]) == {"best.pkl": b"better", "train.log": b"1"}


def test_no_file_is_written_through_a_link_that_leads_out(tmp_path):
    nodes, outside = Nodes(tmp_path, 2), tmp_path / "outside"
    for folder in (outside, nodes.folders[0] / "saved"):
        folder.mkdir()
        (folder / "model").write_text(folder.name)
    (nodes.folders[1] / "saved").symlink_to(outside)
    with pytest.raises(CoveyError, match="behind a link"):
        nodes.share(barrier=1)
    assert tree(outside) == {"model": b"outside"}


def test_a_folder_is_not_replaced_while_it_has_files_that_the_other_node_never_saw(tmp_path):
    nodes = Nodes(tmp_path, 2)
    (nodes.folders[0] / "latest").mkdir()
    nodes.share(barrier=1)
    (nodes.folders[1] / "latest/part").write_text("only here")
    (nodes.folders[0] / "latest").rmdir()
    (nodes.folders[0] / "latest").symlink_to(".")
    with pytest.raises(CoveyError, match="has files here"):
        nodes.share(barrier=2)
    assert (nodes.folders[1] / "latest/part").read_text() == "only here"


def test_caches_and_credentials_stay_on_their_node(tmp_path):
    nodes = Nodes(tmp_path, 2)
    (nodes.folders[0] / ".cache").mkdir()
    for name in (".env", ".cache/big", "kept"):
        (nodes.folders[0] / name).touch()
    nodes.share()
    assert list(tree(nodes.folders[1])) == ["kept"]


# Each rank writes a part of each checkpoint, and rank 0 keeps the last two and a snapshot. Only the download is behind
# a barrier. A rank that saw other files than its peers would fail the first assertion.
PARTS = """
    import os, shutil, signal, time
    from pathlib import Path
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed import barrier

    dist.init_process_group("gloo")
    rank, world, attempt = dist.get_rank(), dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    seen = [None] * world
    dist.all_gather_object(seen, {str(one): one.read_bytes() for one in Path().rglob("*") if one.is_file()})
    assert all(one == seen[0] for one in seen), [sorted(one) for one in seen]
    if rank == 0 and not attempt:
        Path("data").mkdir()
        torch.save(torch.arange(400_000.0), "data/targets.pt")
    barrier()
    targets = torch.load("data/targets.pt")[:4]
    state = {f"weight{number}": torch.zeros(1) for number in range(4)}
    done = torch.load("snapshot.pt") if Path("snapshot.pt").exists() else 0
    if done:
        dcp.load(state, checkpoint_id=f"ckpt-{done}")
    print(f"rank {rank} of {world} goes on from {done}")
    for step in range(done + 1, 13):
        for weight, target in zip(state.values(), targets):
            weight += (target - weight) / 2
        dcp.save(state, checkpoint_id=f"ckpt-{step}")
        if rank == 0:
            with open("snapshot.pt", "wb") as file:
                for _ in range(10 * (step == 3)):  # rank 1 dies meanwhile
                    file.truncate(0)
                    time.sleep(0.05)
                torch.save(step, file)
        if (step, rank) == (3, 1):
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        if step > 3:
            barrier()
            for old in range(1, step - 1) if rank == 0 else ():
                shutil.rmtree(f"ckpt-{old}", ignore_errors=True)
        dist.all_reduce(torch.zeros(1))
        if (step, rank) == (6, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 9:
            print("waiting for other nodes")
        if step in (6, 9):
            time.sleep(600)
    barrier()
    print("error", max(abs(weight.item() - target.item()) for weight, target in zip(state.values(), targets)))
"""


@pytest.mark.services
def test_a_scripts_own_checkpoints_reach_every_node_after_kills_and_a_change_of_nodes(covey, cluster):
    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a", "b")
    job = launch(cluster, "--nnodes=2", "--max-restarts=2", covey.write("train.py", PARTS))
    wait_until(lambda: "waiting for other" in cluster.job_log(job) or cluster.job(job)["state"] == "failed", 120)
    first = "a" if "workers on a, b" in cluster.job_log(job) else "b"
    join(cluster, "c")
    cluster.kill(cluster.nodes[first])
    cluster("wait", job)
    log = cluster.job_log(job)
    for rank, step in product(range(2), (0, 3, 6, 9)):
        assert f"rank {rank} of 2 goes on from {step}" in log
    assert log.count(f"error {3 / 2**12}") == 2
    parts = (".metadata", "__0_0.distcp", "__1_0.distcp")
    kept = ["data/targets.pt", "snapshot.pt", *(f"ckpt-{step}/{part}" for step in (11, 12) for part in parts)]
    assert sorted(cluster("pull", job, "--out=out").stdout.split()) == sorted(f"out/work/{name}" for name in kept)
