"""What a resume must not do: use changed data or damaged files, commit half a round, or lose a model."""

import os
import random
import shutil
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from covey.core.errors import Damaged, UsageError
from covey.core.storage.files import DiskError
from covey.federated import App, CentralDP, Collect, Result
from tests.federated.apps import run_server

app = App()


@app.task
def train(client, model):
    client.state["seen"] = client.state.get("seen", np.zeros(1000)) + 1  # too large to be kept in a row
    return Result({"w": model["w"] + client.state["seen"].mean()})


@app.server
def main(run, rounds: int = 2, data: str = "", log: str = "", private: bool = False):
    first = run.gather(train.bind({"w": np.zeros(2)}), aggregate=Collect()).value
    state = run.state(model={"w": np.zeros(2)})
    privacy = CentralDP(clip=9, noise_multiplier=1) if private else None
    for round in run.rounds(rounds):
        state.model = run.gather(train.bind(state.model), like=state.model, privacy=privacy).value
        run.log(first=float(first[1].value["w"][0]))
        if log:
            with open(log, "a") as file:  # noqa: PTH123
                print(round, file=file)
    return state.model


def run(out, clients=2, force=False, **settings):
    return app.run(clients=clients, workers=0, out=out, resume=True, force=force, settings=settings)


def contents(out):
    return {name: (out / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables").mkdir()
    (path := tmp_path / "tables/north.csv").write_text("weight\n80\n")
    return path


@pytest.mark.parametrize(
    "name", ["tables/north.csv", "tables", "tables/*.csv", "tables/{client}.csv", "tables/**/*.csv"]
)
@pytest.mark.parametrize("by_site", [False, True])
def test_changed_data_is_a_changed_run(tmp_path, table, name, by_site):
    options = {"clients": {"north": {"files": [name]}, "south": {}}} if by_site else {"data": name}
    run("out", **options)
    before, times = contents(tmp_path / "out"), table.stat()
    table.write_text("weight\n81\n")
    os.utime(table, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(UsageError, match="the data has changed: tables"):
        run("out", rounds=3, **options)
    assert contents(tmp_path / "out") == before
    run("out", rounds=3, force=True, **options)
    assert len(run("out", rounds=4, **options).metrics) == 4


def test_data_that_has_gone_is_a_changed_run(table):
    run("out", data="tables/*.csv")
    table.unlink()
    with pytest.raises(UsageError, match="the data has changed: tables"):
        run("out", rounds=3, data="tables/*.csv")
    run("out", rounds=3, force=True, data="tables/*.csv")
    assert len(run("out", rounds=4, data="tables/*.csv").metrics) == 4


def test_data_that_is_saved_again_and_files_that_the_run_writes_are_no_change(tmp_path, table):
    (tmp_path / "train.log").write_text("earlier runs\n")
    run("out", data="tables", log="train.log")
    table.write_text(table.read_text())
    (tmp_path / "train.log").write_text("rotated\n")
    assert len(run("out", rounds=3, data="tables", log="train.log").metrics) == 3


def test_a_file_that_the_run_has_made_is_never_taken_for_its_data(tmp_path, table):
    run("out", log="train.log")
    run("out", log="train.log")  # like a resume that is killed before it commits, this sees no write of its own
    (tmp_path / "train.log").write_text("a round that did not commit\n")
    assert len(run("out", rounds=3, log="train.log").metrics) == 3
    run("out", rounds=3, force=True, data="tables")  # data that is named only later is compared all the same
    table.write_text("weight\n81\n")
    with pytest.raises(UsageError, match="the data has changed: tables"):
        run("out", rounds=4, data="tables")


def test_data_beside_a_cache_that_the_run_makes_is_still_compared(tmp_path, table):
    options = {"data": "tables", "log": "tables/cache"}
    run("out", **options)
    (tmp_path / "tables/another").write_text("written just before a kill\n")
    assert len(run("out", rounds=3, **options).metrics) == 3
    table.write_text("weight\n81\n")
    with pytest.raises(UsageError, match="the data has changed: tables"):
        run("out", rounds=4, **options)
    run("out", rounds=4, force=True, **options)
    assert len(run("out", rounds=5, **options).metrics) == 5


def run_with_files(during_round, **settings):
    """Reads the table once, and calls `during_round` with the number of each round."""
    watching = App()
    task = watching.task(add_one)

    @watching.server
    def main(run, rounds: int = 2, data: str = "tables"):
        state = run.state(total=np.loadtxt("tables/north.csv", skiprows=1, ndmin=1))
        for round in run.rounds(rounds):
            state.total = run.gather(task.bind(state.total)).value
            during_round(round)

    return watching.run(clients=2, workers=0, out="out", resume=True, settings=settings)


@pytest.mark.parametrize("data", ["tables", "tables/north.csv"])
@pytest.mark.parametrize("edit", ["echo 90 >> tables/north.csv", "sed -i s/80/81/ tables/north.csv"])
def test_data_that_is_edited_while_the_run_goes_on_is_changed_data(table, data, edit):
    def during_round(round):
        (table.parent / "notes").write_text(f"round {round}")
        if round == 1:
            subprocess.run(["sh", "-c", edit], check=True)

    (table.parent / "notes").write_text("of an earlier run")
    run_with_files(during_round, data=data)
    with pytest.raises(UsageError, match="the data has changed: tables"):
        run_with_files(during_round, data=data, rounds=3)


def test_files_that_the_run_overwrites_beside_its_data_are_its_output_and_the_data_is_still_compared(table):
    def during_round(round):
        cache.write_text(cache.read_text() + ".")
        save_file({"w": np.full(round, 1.0)}, checkpoint)  # Python does not see this write

    cache, checkpoint = table.with_name("cache"), table.with_name("checkpoint")
    for path in (cache, checkpoint):
        path.write_text("of an earlier run")
    run_with_files(during_round)
    assert len(run_with_files(during_round, rounds=3).metrics) == 3
    table.write_text("weight\n81\n")
    with pytest.raises(UsageError, match="the data has changed: tables"):
        run_with_files(during_round, rounds=4)


def test_fewer_rounds_than_are_committed_cannot_be_forced(tmp_path):
    run(tmp_path, rounds=9)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="holds 9 rounds, and a run cannot go back to round 2"):
        run(tmp_path, rounds=2, force=True, data="other")
    assert contents(tmp_path) == before
    run(tmp_path, rounds=9)  # the changes that were to be forced have not stuck
    assert contents(tmp_path) == before


def test_each_model_that_a_resume_replaces_is_kept(tmp_path):
    models = [run(tmp_path, rounds=rounds).model["w"].tolist() for rounds in (1, 2, 2, 3)]
    kept = [load_file(path)["w"].tolist() for path in sorted((tmp_path / "replaced").iterdir())]
    assert kept == models[:2]
    assert load_file(tmp_path / "model.safetensors")["w"].tolist() == models[3]


def test_a_damaged_model_is_written_again(tmp_path):
    run(tmp_path)
    before = contents(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(before["model.safetensors"][:-1] + b"\1")
    run(tmp_path)
    assert contents(tmp_path) == before


def add_one(client, part):
    return Result(part + 1)


@pytest.mark.parametrize("caught", ["outside the loop", "inside the round"])
def test_a_caught_interrupt_commits_no_half_round(tmp_path, caught):
    def server(run, task):
        state = run.state(body=np.zeros(1), head=np.zeros(1))

        def play(round):
            state.body = run.gather(task.bind(state.body)).value
            if round == 3 and not (run.out / "interrupted").exists():
                (run.out / "interrupted").touch()
                signal.raise_signal(signal.SIGINT)
            state.head = run.gather(task.bind(state.head)).value

        try:
            for round in run.rounds(5):
                try:
                    play(round)
                except KeyboardInterrupt:
                    if caught == "outside the loop":
                        raise
        except KeyboardInterrupt:
            pass
        for _ in run.rounds(1):
            state.head = state.head * 10
        return {"body": state.body, "head": state.head}

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        models = [run_server(server, add_one, out=tmp_path, resume=True).model for _ in range(2)]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert [(model["body"], model["head"]) for model in models] == [(2, 2), (5, 50)]


def test_a_failing_disk_does_not_pass_for_a_break(tmp_path):
    def server(run, task):
        state = run.state(total=np.zeros(1))
        try:
            for round in run.rounds(3):
                state.total = state.total + 1
                if round == 2 and not (run.out / "failed").exists():
                    (run.out / "failed").touch()
                    (run.out / "journal/spools").rmdir()
                run.gather(task.bind(state.total), aggregate=Collect())
        except Exception:
            pass
        return {"total": state.total}

    with pytest.raises(DiskError):
        run_server(server, add_one, out=tmp_path)
    assert run_server(server, add_one, out=tmp_path, resume=True).model["total"] == 3


def test_a_flipped_bit_anywhere_in_the_journal_is_harmless_or_named(tmp_path):
    run(tmp_path / "whole", private=True)
    expected = run(shutil.copytree(tmp_path / "whole", tmp_path / "unharmed"), private=True, rounds=3)
    rng, named = random.Random(0), set()
    paths = sorted(path for path in (tmp_path / "whole/journal").rglob("*") if path.is_file())
    for number, path in enumerate([*paths, *[tmp_path / "whole/journal/journal.db"] * 20]):
        out, data = shutil.copytree(tmp_path / "whole", tmp_path / str(number)), bytearray(path.read_bytes())
        data[rng.choice([at for at, byte in enumerate(data) if byte])] ^= 1 << rng.randrange(8)
        (out / (name := path.relative_to(tmp_path / "whole"))).write_bytes(data)
        try:
            found = run(out, private=True, rounds=3)
        except (Damaged, UsageError) as error:
            named |= {name.parts[1]} if "damaged" in str(error) else set()
        else:
            assert (repr(found.model), found.metrics) == (repr(expected.model), expected.metrics), name
    assert named == {"clients", "journal.db", "secret.key", "spools", "states"}


@pytest.mark.parametrize("harm", ["empty", "delete", "delete the secret"])
def test_a_journal_that_has_lost_a_file_is_no_new_start(tmp_path, harm):
    run(tmp_path, private=True)
    before = contents(tmp_path)
    (tmp_path / "journal" / ("secret.key" if "secret" in harm else "journal.db")).unlink()
    if harm == "empty":
        (tmp_path / "journal/journal.db").touch()
    with pytest.raises(Damaged, match="is missing or damaged"):
        run(tmp_path, private=True, rounds=3)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("earlier_rounds", [0, 2])
def test_a_caught_interrupt_in_a_loops_first_round_saves_no_half_round(tmp_path, earlier_rounds):
    def server(run, task):
        state = run.state(body=np.zeros(1), neck=np.zeros(1), head=np.zeros(1))
        for _ in run.rounds(earlier_rounds) if earlier_rounds else ():
            state.body = state.body + 1
        state.head += 7
        with suppress(KeyboardInterrupt):
            for _ in run.rounds(2):
                state.body = state.neck = run.gather(task.bind(state.body)).value
                state.head += 1
                state.extra = np.ones(1)
                if not (run.out / "interrupted").exists():
                    (run.out / "interrupted").touch()
                    signal.raise_signal(signal.SIGINT)
        return vars(state)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        stopped = run_server(server, add_one, out=tmp_path).model
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped == load_file(tmp_path / "model.safetensors") == {"body": earlier_rounds, "neck": 0, "head": 7}
    assert run_server(server, add_one, out=tmp_path, resume=True).model["body"] == earlier_rounds + 2


def test_a_stopped_runs_model_gives_way_to_the_next_only_if_nobody_has_changed_it(tmp_path):
    def stop_in(last):
        (tmp_path / "last").write_text(str(last))
        with pytest.raises(ZeroDivisionError):
            run_server(server, add_one, out=tmp_path / "out", resume=True)

    def server(run, task):
        state = run.state(model={"w": np.zeros(1)})
        for round in run.rounds(9):
            state.model = {"w": state.model["w"] + 1 / (int((tmp_path / "last").read_text()) - round)}

    stop_in(2)
    stop_in(3)
    assert not (tmp_path / "out/replaced").exists()
    (tmp_path / "out/model.safetensors").write_bytes(b"tuned by hand")
    stop_in(4)
    assert (tmp_path / "out/replaced/model-1.safetensors").read_bytes() == b"tuned by hand"
