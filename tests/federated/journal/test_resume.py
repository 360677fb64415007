import itertools
import os
import shutil
import signal
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from covey.core.errors import Damaged, UsageError
from covey.federated import Collect, Result
from tests.federated import stateful_app
from tests.federated.apps import attempts, run_server

STORED = Path(__file__).parents[2] / "stored"
# Every call that changes what a killed process leaves, which a sync does not.
# SQLite commits in a connection's `__exit__` and checkpoints in `close`.
WRITES = {"mkdir", "pwrite", "write", "writelines", "ftruncate", "replace", "unlink", "rmdir"}
WRITES |= {"executescript", "__exit__", "close", "serialize_file"}


def run(out, **options):
    stateful_app.app.run(**{"clients": 4, "workers": 0, "out": out, **options})
    return (out / "model.safetensors").read_bytes(), (out / "metrics.jsonl").read_bytes()


def listing(folder):
    """No file is opened, since closing one would release SQLite's locks on it."""
    found = {}
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112
        found[entry.name] = listing(entry.path) if entry.is_dir() else (entry.stat().st_size, entry.stat().st_ctime_ns)
    return found


def start_watched(out, on_change, **options):
    """Run in a fork that calls `on_change` with 0, 1, ... after each change to the folder. Return the fork's id."""
    if pid := os.fork():
        return pid
    changes, seen = itertools.count(), [None]

    def watch(frame, event, function):
        # A commit is seen by its return, since `with` does not report its call of `__exit__`.
        committed = event == "return" and frame.f_code.co_name in ("commit", "record_all", "rewind")
        if committed or (event == "c_call" and function.__name__ in WRITES):
            before, seen[0] = seen[0], listing(out)
            if before != seen[0]:
                on_change(next(changes))

    try:
        sys.setprofile(watch)
        run(out, resume=True, **options)
        os._exit(0)
    finally:
        os._exit(1)


def killed_at(point, out, **options):
    """Send a run SIGKILL once the folder has changed so many times. Return False if it never has."""
    pid = start_watched(out, lambda change: change == point and os.kill(os.getpid(), signal.SIGKILL), **options)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def left_by_each_kill(out, **options):
    """Freeze one run after each change to its folder, and copy the folder: that is what SIGKILL would leave then."""
    pid, copies = start_watched(out, lambda _: os.kill(os.getpid(), signal.SIGSTOP), **options), []
    while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        copies.append(out.with_name(f"{out.name}-{len(copies)}"))
        try:
            if out.exists():
                shutil.copytree(out, copies[-1], symlinks=True)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        os.kill(pid, signal.SIGCONT)
    assert os.waitstatus_to_exitcode(status) == 0
    return copies


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.services
def test_a_kill_before_any_write_resumes_to_the_same_bytes(ram_path):
    settings = {"rounds": 2, "clients": 2}
    expected = run(ram_path / "unbroken", settings=settings)
    files = len(list((ram_path / "unbroken").rglob("*")))
    left = left_by_each_kill(ram_path / "broken", settings=settings)
    assert len(left) > 100
    for point, out in enumerate(left):
        assert run(out, resume=True, settings=settings) == expected, f"killed at write {point}"
        assert len(list(out.rglob("*"))) == files, f"a kill at write {point} left litter"
        shutil.rmtree(out)


def test_kills_while_extending_resume_to_the_same_bytes(ram_path):
    expected = run(ram_path / "unbroken", settings={"rounds": 3, "clients": 2})
    run(ram_path / "short", settings={"rounds": 2, "clients": 2})
    for point in range(0, 30, 2):
        out = shutil.copytree(ram_path / "short", ram_path / str(point))
        assert killed_at(point, out, settings={"rounds": 3, "clients": 2})
        assert run(out, resume=True, settings={"rounds": 3, "clients": 2}) == expected


@pytest.mark.parametrize("first", [0, 2])
def test_raising_rounds_extends_the_run_at_any_worker_count(tmp_path, first):
    run(tmp_path / "a", settings={"rounds": first})
    assert run(tmp_path / "a", settings={"rounds": 5}, resume=True, workers=2) == run(
        tmp_path / "b", settings={"rounds": 5}
    )


def test_resuming_a_finished_run_changes_nothing(tmp_path):
    assert run(tmp_path) == run(tmp_path, resume=True) == run(tmp_path, resume=True)


def test_a_stored_run_of_format_2_goes_on_with_its_clients_states_and_collected_results(tmp_path):
    """The folder is what `stateful_app` left when it was killed in round 3. Never make it anew."""
    out = shutil.copytree(STORED / "run-2-states", tmp_path / "stored")
    outcome = stateful_app.app.run(clients=4, workers=0, out=out, resume=True, force=True)
    unbroken = stateful_app.app.run(clients=4, workers=0)
    assert outcome.metrics[0] == {"round": 0, "sizes": [3, 4, 5, 6]}
    assert (out / "metrics.jsonl").read_text().startswith((STORED / "run-2-states/metrics.jsonl").read_text())
    for name, array in unbroken.model.items():
        np.testing.assert_allclose(outcome.model[name], array, rtol=1e-12)


@pytest.mark.parametrize("was_killed", [False, True])
def test_a_run_of_format_1_is_refused_and_left_as_it_is(tmp_path, was_killed):
    (tmp_path / "ended/journal").mkdir(parents=True)
    with closing(sqlite3.connect(tmp_path / "ended/journal/journal.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE run (key, value); PRAGMA user_version = 1;")
        shutil.copytree(tmp_path / "ended", tmp_path / "killed", ignore=shutil.ignore_patterns("*-shm"))
    out = tmp_path / ("killed" if was_killed else "ended")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}

    before = contents()
    with pytest.raises(UsageError, match=r"has format 1.*start a new run"):
        run(out, resume=True, force=True)
    assert contents() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "holds a run; go on with it using --resume"),
        ({"seed": 1}, "--seed was 0, now 1"),
        ({"clients": 5}, "--clients was 4, now 5"),
        ({"threads": 2}, "--threads was 1, now 2"),
        ({"settings": {"clients": 2}}, "clients was 3, now 2"),
        ({"settings": {"rounds": 2}}, "rounds was 3, now 2"),
    ],
)
def test_a_different_run_is_refused_and_nothing_is_lost(tmp_path, options, message):
    before = run(tmp_path)
    with pytest.raises(UsageError, match=message):
        run(tmp_path, **{"resume": True, **options})
    assert run(tmp_path, resume=True) == before


def test_force_goes_on_with_other_settings(tmp_path):
    before = run(tmp_path)[1].splitlines()
    after = run(tmp_path, resume=True, force=True, settings={"rounds": 4, "clients": 1})[1].splitlines()
    assert (after[:4], len(after)) == (before[:4], len(before) + 1)


@pytest.mark.parametrize("resume", [False, True])
def test_somebody_elses_files_are_not_overwritten(tmp_path, resume):
    (tmp_path / "model.safetensors").write_text("precious")
    with pytest.raises(UsageError, match=r"holds a model\.safetensors but no run"):
        run(tmp_path, resume=resume)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_folder_in_use_is_refused(tmp_path):
    inside, done = threading.Event(), threading.Event()

    def hold(run):
        inside.set()
        done.wait(60)

    holder = threading.Thread(target=run_server, args=(hold,), kwargs={"out": tmp_path})
    holder.start()
    inside.wait(60)
    with pytest.raises(UsageError, match="in use by a run that is still going"):
        run(tmp_path, resume=True, force=True)
    done.set()
    holder.join()


def test_damage_and_newer_formats_are_named(tmp_path):
    run(tmp_path)
    path = max(tmp_path.glob("journal/states/*"))
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(Damaged, match="is missing or damaged"):
        run(tmp_path, resume=True)
    with sqlite3.connect(tmp_path / "journal/journal.db") as db:
        db.execute("PRAGMA user_version = 99")
    db.close()
    with pytest.raises(UsageError, match="needs a newer Covey"):
        run(tmp_path, resume=True)
    (tmp_path / "journal/journal.db").write_text("not a database" * 100)
    with pytest.raises(Damaged, match=r"journal\.db is damaged"):
        run(tmp_path, resume=True)


class Crash(Exception):
    pass


@pytest.mark.parametrize("leave", ["break", "caught", "return", "escapes", "escapes past a finally"])
def test_a_round_that_is_left_commits_only_if_the_function_goes_on(tmp_path, leave):
    ran = []

    def server(run):
        state = run.state(total=0)
        rounds = run.rounds(4)
        try:
            for round in rounds:
                ran.append(round)
                state.total += round
                if len(ran) == 2 and leave == "break":
                    break
                if len(ran) == 2 and leave == "return":
                    return {"total": state.total}
                if len(ran) == 2:
                    raise Crash
        except Crash:
            if leave != "caught":
                raise
        finally:
            if "finally" in leave:
                run.log(tidied=True)
        return {"total": state.total}

    if "escapes" in leave:
        with pytest.raises(Crash):
            run_server(server, out=tmp_path)
    else:
        run_server(server, out=tmp_path)
    total = run_server(server, out=tmp_path, resume=True).model["total"]
    assert (ran, total) == (([1, 2, 2, 3, 4], 10) if "escapes" in leave else ([1, 2], 3))


def test_an_exchange_before_the_rounds_is_not_asked_again(tmp_path):
    def server(run, task):
        mean = run.gather(task.bind()).value
        for _ in run.rounds(1):
            pass
        return {"mean": mean}

    for resume in (False, True):
        assert (
            run_server(server, lambda client: Result(attempts(client)), out=tmp_path, resume=resume).model["mean"] == 1
        )


def test_a_loop_that_the_app_skips_by_itself_is_not_mistaken_for_the_next(tmp_path):
    def server(run):
        state = run.state(warm=False)
        if not state.warm:
            for _ in run.rounds(2):
                state.warm = True
        for _ in run.rounds(3):
            pass

    run_server(server, out=tmp_path)
    with pytest.raises(UsageError, match="in the same order each time"):
        run_server(server, out=tmp_path, resume=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_disk_use_does_not_grow_with_the_rounds(tmp_path, workers):
    def train(client, model):
        client.state["last"] = model
        return Result(model + 1 if client.index else np.nan)

    def server(run, task):
        state = run.state(model=np.zeros(50_000))
        for _ in run.rounds(60):
            run.gather(task.bind(state.model), aggregate=Collect())
            state.model = run.gather(task.bind(state.model), like=state.model).value
            run.log(size=size_of(tmp_path))

    sizes = [line["size"] for line in run_server(server, train, clients=5, workers=workers, out=tmp_path).metrics]
    assert sizes[-1] - sizes[5] < 200_000  # half of one model


def test_references_into_the_state_see_what_they_would_in_an_unbroken_run(tmp_path):
    crashes = iter([False, True])

    def server(run):
        state = run.state(model={"w": np.zeros(1)}, replaced=np.zeros(1), permuted=np.ones((2, 3, 4)).swapaxes(0, 1))
        model, w = state.model, state.model["w"]
        for _ in run.rounds(2):
            model["w"] += 1
            state.replaced = state.replaced + 1
        teacher = state.replaced
        for round in run.rounds(3):
            if round == 2 and next(crashes, False):
                raise Crash
            w += teacher
            state.replaced = state.replaced + 1
        return {"w": state.model["w"], "teacher": teacher, "strides": np.array(state.permuted.strides)}

    unbroken = run_server(server).model
    with pytest.raises(Crash):
        run_server(server, out=tmp_path)
    assert (unbroken["w"], unbroken["teacher"]) == (8, 2)
    assert repr(run_server(server, out=tmp_path, resume=True).model) == repr(unbroken)


def test_extending_a_loop_drops_what_later_loops_added_to_the_state(tmp_path):
    lengths = iter([2, 3])

    def server(run):
        state = run.state()
        for _ in run.rounds(next(lengths)):
            pass
        for _ in run.rounds(2):
            state.n = getattr(state, "n", 0) + 1
        return {"n": state.n}

    assert [run_server(server, out=tmp_path, resume=True).model["n"] for _ in range(2)] == [2, 2]
