"""Flipped bits and full disks are real, and each check of how Covey takes them fails when it should."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.chaos.damage import Flip, Stored, stored_files
from tests.chaos.federated_kinds import Federated, Private
from tests.chaos.job import Note
from tests.chaos.kinds import Custom
from tests.chaos.repairs import Repairs
from tests.chaos.stand_in import found


@pytest.fixture
def flip(testbed, covey):
    """Store a file on a host, and damage it."""

    def make(host, name, target, job=None):
        path = covey.write(f"{host}/{name}", "what was stored")
        testbed.flips.append(made := Flip.make(Stored(host, path, target, job), random.Random(0)))
        if job:
            job.flips.append(made)
        return made

    return make


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=st.binary(min_size=1, max_size=200), seed=st.integers())
def test_a_flip_changes_one_bit_and_can_be_undone(tmp_path, content, seed):
    (path := tmp_path / "file").write_bytes(content)
    written = path.stat().st_mtime_ns
    flip = Flip.make(Stored("n0", path, "blob", None), random.Random(seed))
    assert (int.from_bytes(path.read_bytes()) ^ int.from_bytes(content)).bit_count() == 1
    assert path.stat().st_mtime_ns == written
    assert flip.is_in(path)
    assert flip.undo()
    assert path.read_bytes() == content
    assert not flip.undo()


def test_each_stored_file_is_a_target_of_the_job_that_owns_it(testbed, make, covey):
    job = make(Private)
    job.id, job.state = "0123456789", "running"
    expected = {
        "coordinator/covey.db": ["database"],
        "coordinator/jobs/0123456789/run/journal/journal.db-wal": ["write-ahead log", "privacy ledger"],
        "coordinator/jobs/0123456789/run/journal/spools/ab/outcome": ["stored gather"],
        "coordinator/jobs/0123456789/run/metrics.jsonl": ["output"],
        "coordinator/jobs/0123456789/log": [],
        "n0/jobs/0123456789/states/1-1-ab": ["client.state"],
        "n0/work/0123456789/out/checkpoints/step-0000000005-ab.safetensors": ["checkpoint"],
        "n0/work/0123456789/out/model/its-own": [],
        "n0/cache/bundles/ab": ["blob"],
        "n0/a-new-kind-of-file": ["other file"],
    }
    for name in expected:
        covey.write(name, "[1.4375, 1]" if "wal" in name else "")
    files = list(stored_files(testbed.folders, [job]))
    assert {name: [one.target for one in files if one.path == covey.folder / name] for name in expected} == expected
    assert all(file.is_of(job) == (job.id in file.path.parts) for file in files)
    ledger = next(file for file in files if file.target == "privacy ledger")
    Flip.make(ledger, random.Random(0))
    assert ledger.path.read_text() in ("[1.4374, 1]", "[1.4377, 1]")


def test_damage_hits_only_the_jobs_that_have_the_file(make, flip, covey):
    owner, sharer, other = jobs = [make(kind) for kind in (Federated, Private, Custom)]
    owner.id, sharer.id, other.id = "1111111111", "2222222222", "3333333333"
    bundle = flip("coordinator", f"jobs/{owner.id}/blobs/ab", "blob", owner)
    covey.write(f"coordinator/jobs/{other.id}/blobs/ab", "a copy of its own")
    covey.write(f"coordinator/jobs/{sharer.id}/blobs/cd", "").with_name("ab").hardlink_to(bundle.file.path)
    assert [bundle.hits(job) for job in jobs] == [True, True, False]
    cached, shared = flip("n0", "cache/bundles/ab", "blob"), flip("coordinator", "covey.db", "database")
    other.state = "succeeded"
    assert [shared.hits(job) for job in jobs] == [True, True, False]
    assert [one.may_hit_later_jobs for one in (bundle, cached, shared)] == [False, False, True]
    shared.undo()
    assert not shared.may_hit_later_jobs


def test_a_job_may_fail_only_by_naming_damage_that_has_hit_it(make, flip, findings):
    job, other = make(Federated), make(Custom)
    job.state = other.state = "failed"
    flip("n0", "states/1-1-ab", "client.state", job)
    for one, reason, expected in [
        (job, "client 0 has a damaged client.state", ""),
        (job, "states/1-1-ab is damaged", ""),
        (job, "some client has sent a damaged update", "6 it ended as failed"),
        (job, "cannot decode client.state", "6 it ended as failed"),
        (other, "client 0 has a damaged client.state", "1 it ended as failed"),
    ]:
        one.conclude(reason)
        assert found(findings)[: len(expected) or None] == expected


def test_a_client_may_be_left_out_only_for_damage_on_its_own_node(make, flip, findings):
    job = make(Federated)
    job.flaws, why = {}, "has a damaged client.state"
    flip("n0", "states/1-1-ab", "client.state", job)
    job.judge_lines([{"round": 1, "clients": [2], "failures": {"0": why, "1": why}}])
    assert found(findings) == f"1 client 1 in round 1 was left out because it {why}"


def test_a_damaged_job_may_go_back_only_if_it_says_so(make, flip, findings):
    job = make(Custom)
    flip("coordinator", "files/blobs/ab", "checkpoint", job)
    job.hold({"primary": 5}, now=10)
    job.judge_trail([Note(11, "primary", "start", 4)])
    job.story = lambda: "checkpoints/primary is damaged"
    job.judge_setbacks()
    assert not found(findings)
    job.story = lambda: "all is well"
    job.judge_setbacks()
    assert found(findings) == "6 primary went on from step 4, though the coordinator had step 5, and it named no damage"


def test_a_pull_gives_true_files_and_names_the_others(make, flip, covey, findings):
    job, whole, partial = make(Custom), covey.folder / "whole", covey.folder / "partial"
    for name in ("whole/model", "whole/metrics", "partial/metrics"):
        covey.write(name, "what was stored")
    job.pulled = whole
    job.judge_pull(whole, 1, "model is damaged")
    assert found(findings) == "6 its outputs could not be pulled: model is damaged"
    damaged = flip("coordinator", "run/model", "output", job).file.path
    job.judge_pull(partial, 1, "model is damaged")
    assert not found(findings)
    for status, said in [(0, "model is damaged"), (1, "something is damaged")]:
        job.judge_pull(partial, status, said)
        assert found(findings).startswith("6 model was neither pulled nor named as damaged")
    shutil.copy(damaged, partial)
    job.judge_pull(partial, 0, "")
    assert found(findings) == "6 model was pulled with its flipped bit\n6 model was pulled with other bytes than before"


def test_a_log_may_lack_lines_only_if_a_disk_was_full_and_it_says_so(make, findings):
    job, marked = make(Custom), "covey: some lines were lost, since the disk is full"
    for job.starved, log, is_wrong in [(set(), marked, True), ({"n0"}, "", True), ({"n0"}, marked, False)]:
        job.judge_outputs("", log)
        assert ("its log lacks its last line" in found(findings)) == is_wrong


def test_a_host_may_end_only_by_naming_its_own_damage_and_is_then_repaired(testbed, flip, findings):
    repairs, path = Repairs(testbed, findings), flip("n0", "node.json", "other file").file.path
    testbed.end("n0", f"error: {path} is damaged")
    repairs.attend("n0")
    assert (path.read_text(), testbed.started, testbed.setups, found(findings)) == ("what was stored", ["n0"], 0, "")
    repairs.attend("n0")  # there is nothing left to restore
    assert (testbed.setups, found(findings)) == (1, "")
    for name, said in [("n1", f"error: {path} is damaged"), ("n0", "error: turned away; delete node.json")]:
        testbed.end(name, said)
        repairs.attend(name)
        assert found(findings) == f"1 {name} has ended by itself, with status 1: {said}"


def test_a_full_disk_may_keep_a_host_from_starting_but_not_end_it(testbed, findings):
    repairs = Repairs(testbed, findings)
    testbed.end("n0", "error: No space left on device")
    testbed.full, testbed.filled_while_starting = {"n0"}, {"n0"}
    repairs.attend("n0")
    assert not testbed.started
    testbed.full.clear()
    repairs.attend("n0")
    assert (testbed.started, found(findings)) == (["n0"], "")
    testbed.filled_while_starting.clear()
    repairs.attend("n0")
    assert found(findings).startswith("1 n0 has ended by itself")


@pytest.mark.services
def test_a_disk_is_really_full_and_no_mount_is_left(tmp_path):
    code = f"""if True:
        from pathlib import Path
        from tests.chaos import disks
        disks.enter_namespace()
        disk = disks.Disk(folder := Path("{tmp_path}/disk"))
        (folder / "first").write_text("kept")
        disk.fill(0)
        try:
            (folder / "second").write_text("lost")
        except OSError as error:
            print(error.strerror)
        disk.free()
        (folder / "second").write_text("kept too")
        disk.unmount(keep=True)
    """
    said = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert said == "No space left on device\n"
    assert [path.read_text() for path in sorted((tmp_path / "disk").iterdir())] == ["kept", "kept too"]
    assert not (tmp_path / "disk").is_mount()
