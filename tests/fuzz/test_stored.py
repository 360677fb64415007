"""What Covey wrote itself, and a disk or a copy has damaged since."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from covey.core.values import codec
from covey.elastic.launcher.storage import history, queues
from covey.federated import App, Mean, Result
from covey.node import identity
from covey.protocol.advice import suggestions
from covey.runtimes.ledger import FolderLedger
from tests.fuzz.guard import as_json, fuzz, in_file, with_altered_header

STORED = Path(__file__).parents[1] / "stored"
app = App()


@app.task
def train(client, model):
    client.state["calls"] = client.state.get("calls", 0) + 1
    return Result(model + 1)


@app.server
def main(run, rounds: int = 2):
    state = run.state(model=run.gather(train.bind(np.zeros(2)), aggregate=Mean()).value)
    for _ in run.rounds(rounds):
        state.model = run.gather(train.bind(state.model)).value
        run.log(size=float(state.model[0]))
    return {"model": state.model}


def rotted(data, rng):
    """As storage does it: nothing moves. Most of a database is empty, so it aims at what is not."""
    data, at = bytearray(data), rng.choice([at for at, byte in enumerate(data) if byte])
    match rng.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 512] = bytes(len(data[at : at + 512]))
        case 2:
            data[at] = rng.randrange(256)
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def test_a_run_is_resumed_to_the_same_result_or_refused(tmp_path):
    whole, out = tmp_path / "whole", tmp_path / "out"
    app.run(clients=2, workers=0, out=whole)
    stored = {
        path.relative_to(whole): path.read_bytes() for path in sorted(whole.glob("journal/**/*")) if path.is_file()
    }
    expected = app.run(clients=2, workers=0, settings={"rounds": 3})
    database = Path("journal/journal.db")

    def resume(change):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(whole, out)
        (out / change[0]).write_bytes(change[1])
        found = app.run(clients=2, workers=0, out=out, resume=True, settings={"rounds": 3})
        assert (repr(found.model), found.metrics) == (repr(expected.model), expected.metrics)

    def mutate(_, rng):
        name = rng.choice([*(name for name in stored if stored[name]), *[database] * 10])
        return name, rotted(stored[name], rng)

    (outcome,) = (name for name in stored if name.name == "outcome")
    pinned = [
        (outcome, stored[outcome].replace(b"accepted", b"acceptef")),
        (database, stored[database][:-4096] + bytes(4096)),
    ]
    edits = [(b'"code"', b'"cade"'), (b'"size":', b'"size";'), (b"CREATE TABLE run", b"CREATE \xd2ABLE run")]
    pinned += [(database, stored[database].replace(*edit)) for edit in edits]
    fuzz(resume, [(database, stored[database])], mutate, pinned=pinned, count=10)


def test_a_value_is_read_or_refused():
    fuzz(codec.decode, [(STORED / "value-1").read_bytes()], with_altered_header, refusals=codec.Undecodable)


def shards(path):
    loaded = queues.ShardQueues()
    loaded.load(path.parent)
    return [loaded.take(int(call)) for call in loaded.dump() if call in ("0", "1")]


def runtime(path):
    return FolderLedger(path.parent).history(path.stem)


FILES = {
    "shards-1/checkpoints/shards.json": shards,
    "shards-2/checkpoints/shards.json": shards,
    "runtimes-1/tiny.json": runtime,
    "deployment-3/a/node.json": lambda path: identity.establish(path.parent, None, None, None, None, as_device=True),
}


@pytest.mark.parametrize("name", FILES)
def test_a_record_is_read_or_refused(tmp_path, name):
    fuzz(in_file(tmp_path / Path(name).name, FILES[name]), [(STORED / name).read_bytes()], as_json)


def test_a_damaged_history_stops_no_job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    earlier, valid = history.RunHistory(["a"]), (STORED / "history-1.json").read_bytes()
    earlier.add(history.TrainingRecord())
    (path,) = tmp_path.rglob("*.json")
    advise = in_file(path, lambda _: suggestions([history.TrainingRecord(), *earlier.runs()], on_nodes=False))
    pinned = [json.dumps({"runs": [{"peak_memory": odd}]}).encode() for odd in ("a", 10**400)]
    fuzz(advise, [valid], as_json, pinned=pinned, refusals=())
