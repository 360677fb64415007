"""The blocks of the pages on elastic and custom jobs, run as they stand."""

import inspect
import json
import re
import subprocess
import sys

import pytest

from tests.docs import shell
from tests.docs.pages import covers, executed

pytestmark = pytest.mark.services

TRUTH = [1, -2, 3]
BEFORE_THE_LOOP = """
import sys
from pathlib import Path

scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
loss = lambda model, data: torch.nn.functional.mse_loss(model(data[0]), data[1])
evaluate = lambda model: print("evaluated", file=sys.stderr, flush=True)
score = lambda path: path.with_suffix(".score").open("x").close()  # which fails if it is done twice
"""


@covers(
    "elastic.md", script="# restored, if it has been saved", commands="covey launch", files="OUT/", loading="load_file("
)
def test_the_elastic_script_learns_resumes_and_leaves_a_checkpoint_that_loads(script, commands, files, loading, covey):
    import safetensors.torch
    import torch

    covey.write("train.py", script)
    assert json.loads(shell.follow(covey, commands).stdout)[0] == pytest.approx(TRUTH, abs=1e-3)

    path = max(covey.folder.glob("run/checkpoints/*.safetensors"))
    named = files.split()[0].replace("OUT", "run").replace("1200", "0800").replace("CHECKSUM", r"\w+")
    assert re.fullmatch(named, str(path.relative_to(covey.folder)))
    net = executed(loading, safetensors=safetensors, path=path, net=torch.nn.Linear(3, 1))["net"]
    assert net.weight[0].tolist() == pytest.approx(TRUTH, abs=1e-3)


@covers("elastic.md", script="# restored, if it has been saved", accumulation="batch.split(", shards="elastic.shards(")
def test_accumulation_learns_and_shards_are_each_done_once(script, accumulation, shards, covey):
    first_loop = re.search(r"^for batch.*?\n\n", script, re.S | re.M)[0]
    state = re.search(r"^state = .*\n", script, re.M)[0]
    with_scheduler = state.replace("optimizer=optimizer", "optimizer=optimizer, scheduler=scheduler")
    covey.write(
        "train.py", script.replace(state + first_loop, BEFORE_THE_LOOP + with_scheduler + accumulation + shards)
    )
    for number in range(5):
        covey.write(f"data/{number}.parquet", "")
    done = covey("launch", "--nproc-per-node", 2, "train.py")
    assert json.loads(done.stdout)[0] == pytest.approx(TRUTH, abs=0.05)
    assert done.stderr.count("evaluated") == 2 * 10
    assert len(list(covey.folder.glob("data/*.score"))) == 5


@covers("elastic.md", values="losses=[]", epochs="for state.epoch in", resize="on_resize={")
def test_plain_values_count_a_loss_and_epochs(values, epochs, resize):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    from covey import elastic

    model = torch.nn.Linear(1, 1)
    names = {"elastic": elastic, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    assert executed(values, loss=0.5, **names)["state"].best == 0.5
    sampler, trained = DistributedSampler(range(4), 1, 0), []
    names |= {"sampler": sampler, "loader": DataLoader([(0, 1)] * 4, 2, sampler=sampler), "evaluate": id}
    state = executed(epochs, train=lambda *_: trained.append(sampler.epoch), **names)["state"]
    assert (trained, state.step, state.epoch) == (sorted([*range(10)] * 2), 20, 9)
    assert executed(resize, elastic=elastic)["state"].seen == 0


@covers("elastic.md", signature="prefetch_factor=")
def test_the_signature_of_batches_is_the_real_one(signature):
    from covey import elastic

    shown = executed(f"def {signature.strip().removeprefix('state.')}: ...")["batches"]
    real = list(inspect.signature(elastic.State.batches).parameters.values())[1:]
    assert list(inspect.signature(shown).parameters.values()) == [one.replace(annotation=one.empty) for one in real]


TRAINER = """
    import importlib.metadata, json, os, sys
    importlib.metadata.version("scikit-learn")
    data = os.listdir(os.environ.get("SM_CHANNEL_TRAIN", "."))
    with open(os.environ["AIP_MODEL_DIR"] + "seen.json", "w") as file:
        json.dump([sys.argv[1:], "rows.csv" in data], file)
"""


@pytest.fixture
def project(covey, monkeypatch):
    """Returns what the trainer has seen: its arguments, and whether it got the input."""
    monkeypatch.setenv("XDG_STATE_HOME", str(covey.folder / "state"))
    for name in ("COVEY_SERVER", "COVEY_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    covey.write("train.py", TRAINER)
    covey.write("data/train/rows.csv", "")
    return lambda out: json.loads((covey.folder / out / "model/seen.json").read_text())


@covers("jobs.md", code="ScriptJob(")
def test_a_script_job_from_python(code, covey, project):
    subprocess.run([sys.executable, "-c", code], cwd=covey.folder, check=True)
    assert project("runs/train-1") == [["--epochs", "3"], False]


@covers("vertex-sagemaker.md", code="ScriptJob(", command="covey submit")
def test_hyperparameters_and_inputs_from_python_and_the_command_line(code, command, covey, project):
    subprocess.run([sys.executable, "-c", code], cwd=covey.folder, check=True)
    (covey.folder / "runs/first").rename(covey.folder / "from-python")
    shell.follow(covey, command)
    assert project("from-python") == project("runs/first") == [["--epochs", "3"], True]


@covers("start.md", commands="covey launch")
def test_a_first_elastic_and_a_first_custom_job(commands, covey):
    covey.write("train.py", "import os, sys; open(f'seen-{os.getpid()}', 'x').write(' '.join(sys.argv[1:]))")
    shell.follow(covey, commands)
    seen = sorted(path.read_text() for path in covey.folder.glob("seen-*"))
    assert seen[:3] == ["", "", "--epochs 3"]  # two ranks and the primary, which need not wait for its worker
