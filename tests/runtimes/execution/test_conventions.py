import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol.states import OUTPUT_FOLDERS, ReplicaRole
from covey.runtimes.execution.conventions import arrange, failure_note, is_never_inherited
from covey.runtimes.execution.replica_context import ReplicaAddress, ReplicaContext

SCRIPTS = Path(__file__).parents[2] / "jobs" / "scripts"
ALL_PARTS = [
    ReplicaRole.PRIMARY,
    ReplicaRole.WORKER,
    ReplicaRole.WORKER,
    ReplicaRole.PARAMETER_SERVER,
    ReplicaRole.EVALUATOR,
]


def cluster(parts, host="127.0.0.1"):
    return [ReplicaAddress(part, "node", host, 5000 + rank) for rank, part in enumerate(parts)]


def context_in(root, members=None, rank=0, hyperparameters=None, inputs=("train",)):
    for folder in (*(f"out/{name}" for name in OUTPUT_FOLDERS), *inputs):
        (root / folder).mkdir(parents=True, exist_ok=True)
    return ReplicaContext(
        job="job-1",
        members=members or cluster([ReplicaRole.PRIMARY]),
        rank=rank,
        entry="train.py",
        cpu=0.5,
        gpus=2,
        hyperparameters=hyperparameters or {},
        inputs={name: root / name for name in inputs},
        out=root / "out",
        scratch=Path(tempfile.mkdtemp(dir=root)),
    )


def plain(context):
    return arrange(context, in_container=False, as_sagemaker=False)


def on_this_machine(arrangement, path):
    """What a path in the container leads to, and whether it may be written."""
    mount = next(mount for mount in reversed(arrangement.mounts) if Path(path).is_relative_to(mount.target))
    return mount.source / Path(path).relative_to(mount.target), mount.writable


def test_one_replica_has_vertex_folders_and_no_tf_config(tmp_path):
    variables = plain(context_in(tmp_path)).variables
    assert variables["AIP_MODEL_DIR"] == f"{tmp_path}/out/model/"
    assert variables["AIP_CHECKPOINT_DIR"] == f"{tmp_path}/out/checkpoints/"
    assert variables["AIP_TENSORBOARD_LOG_DIR"] == f"{tmp_path}/out/logs/"
    assert variables["CLOUD_ML_JOB_ID"] == variables["TRAINING_JOB_NAME"] == "job-1"
    assert json.loads(variables["CLUSTER_SPEC"])["cluster"] == {"workerpool0": ["127.0.0.1:5000"]}
    assert "TF_CONFIG" not in variables
    assert [variables[name] for name in ("RANK", "WORLD_SIZE", "SM_NUM_CPUS", "SM_NUM_GPUS")] == ["0", "1", "1", "2"]


def test_an_evaluator_is_outside_the_tensorflow_cluster_and_the_torch_world(tmp_path):
    members = cluster(ALL_PARTS, "fd00::1")
    worker, server, evaluator = (plain(context_in(tmp_path, members, rank)).variables for rank in (2, 3, 4))
    assert json.loads(evaluator["TF_CONFIG"]) == {
        "cluster": {
            "chief": ["[fd00::1]:5000"],
            "worker": ["[fd00::1]:5001", "[fd00::1]:5002"],
            "ps": ["[fd00::1]:5003"],
        },
        "task": {"type": "evaluator", "index": 0},
        "environment": "cloud",
    }
    assert json.loads(evaluator["CLUSTER_SPEC"])["task"] == {"type": "workerpool3", "index": 0}
    assert json.loads(worker["TF_CONFIG"])["task"] == {"type": "worker", "index": 1}
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    assert [worker[name] for name in names] == ["2", "3", "0", "fd00::1", "5000"]
    assert not set(names) & (server.keys() | evaluator.keys())


@st.composite
def clusters(draw):
    parts = [ReplicaRole.PRIMARY] + [part for part in list(ReplicaRole)[1:] for _ in range(draw(st.integers(0, 5)))]
    hosts = draw(st.lists(st.sampled_from(["127.0.0.1", "::1", "10.0.0.9", "10.0.0.10", "fd00::1", "zed"]), min_size=1))
    return [ReplicaAddress(part, "node", draw(st.sampled_from(hosts)), 5000 + rank) for rank, part in enumerate(parts)]


@settings(max_examples=30, deadline=None)
@given(clusters(), st.booleans())
def test_replicas_agree_on_the_cluster_and_each_finds_itself_in_it(members, in_container):
    with tempfile.TemporaryDirectory() as root:
        contexts = [context_in(Path(root), members, rank) for rank in range(len(members))]
        arrangements = [arrange(context, in_container=in_container, as_sagemaker=False) for context in contexts]
    first = arrangements[0].variables
    hosts = json.loads(first["SM_HOSTS"])
    assert hosts == sorted(set(hosts))
    for rank, (member, arrangement) in enumerate(zip(members, arrangements, strict=True)):
        variables = arrangement.variables
        assert all(map(is_never_inherited, variables))
        assert variables["SM_HOSTS"] == first["SM_HOSTS"]
        assert hosts.index(variables["SM_CURRENT_HOST"]) == rank
        assert arrangement.hosts.get(hosts[0], hosts[0]) == members[0].host
        if in_container:
            assert arrangement.hosts[variables["SM_CURRENT_HOST"]] == member.host
        for name in {"CLUSTER_SPEC", "TF_CONFIG"} & variables.keys():
            spec = json.loads(variables[name])
            assert spec["cluster"] == json.loads(first[name])["cluster"]
            if spec["task"]["type"] != "evaluator":
                host, _, port = spec["cluster"][spec["task"]["type"]][spec["task"]["index"]].rpartition(":")
                assert (host.strip("[]"), int(port)) == (member.host, member.port)
    ranks = [int(each.variables["RANK"]) for each in arrangements if "RANK" in each.variables]
    assert ranks == list(range(int(first["WORLD_SIZE"])))


def test_scripts_on_this_machine_can_each_listen_at_their_own_name(tmp_path):
    variables = plain(context_in(tmp_path, cluster(ALL_PARTS))).variables
    assert variables["SM_NETWORK_INTERFACE_NAME"] in psutil.net_if_addrs()
    hosts = json.loads(variables["SM_HOSTS"])
    for host in hosts if sys.platform == "linux" else hosts[:1]:
        with socket.create_server((host, 0)) as server:
            socket.create_connection((host, server.getsockname()[1]), timeout=5).close()


def test_hyperparameters_are_spelt_as_sagemaker_spells_them(tmp_path):
    given = {"n": 3, "batch-size": 8, "amp": True, "none": None, "sizes": [1, 2], "opt": {"b": 1, "a": "x"}, "s": "a b"}
    arrangement = plain(context_in(tmp_path, hyperparameters=given | {"sagemaker_mpi_enabled": False}))
    assert arrangement.arguments == [
        *("--amp", "True", "--batch-size", "8", "-n", "3", "--none", ""),
        *("--opt", "a=x,b=1", "-s", "a b", "--sizes", "[1, 2]"),
    ]
    variables = arrangement.variables
    assert {name.removeprefix("SM_HP_"): value for name, value in variables.items() if name.startswith("SM_HP_")} == {
        "AMP": "true",
        "BATCH-SIZE": "8",
        "BATCH_SIZE": "8",
        "N": "3",
        "NONE": "",
        "OPT": '{"a":"x","b":1}',
        "S": "a b",
        "SIZES": "[1,2]",
    }
    assert json.loads(variables["SM_HPS"]) == json.loads(variables["SM_TRAINING_ENV"])["hyperparameters"] == given
    assert json.loads(variables["SM_FRAMEWORK_PARAMS"]) == {"sagemaker_mpi_enabled": False}


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


@settings(max_examples=50, deadline=None)
@given(st.dictionaries(st.text(min_size=1, max_size=8), values, max_size=4))
def test_any_hyperparameters_arrive_whole_and_as_strings_in_the_file(hyperparameters):
    with tempfile.TemporaryDirectory() as root:
        arrangement = plain(context_in(Path(root), hyperparameters=hyperparameters))
        written = json.loads(Path(arrangement.variables["SM_INPUT_CONFIG_DIR"], "hyperparameters.json").read_text())
    assert json.loads(arrangement.variables["SM_HPS"]) == hyperparameters
    assert len(arrangement.arguments) == 2 * len(hyperparameters)
    assert all(name.isascii() and name.isprintable() and "=" not in name for name in arrangement.variables)
    for name, value in hyperparameters.items():
        assert value == (written[name] if isinstance(value, str) else json.loads(written[name]))


def test_a_script_finds_its_folders_by_either_route(tmp_path):
    arrangement = arrange(context_in(tmp_path, inputs=("train", "test")), in_container=False, as_sagemaker=True)
    variables = arrangement.variables
    assert (arrangement.arguments, arrangement.mounts, arrangement.hosts) == ([], [], {})
    assert variables["SM_CHANNELS"] == '["test","train"]'
    assert Path(variables["SM_INPUT_DIR"], "data/train").samefile(variables["SM_CHANNEL_TRAIN"])
    assert variables["SM_CHANNEL_TRAIN"] == str(tmp_path / "train")
    assert Path(variables["SM_OUTPUT_DIR"], "data").samefile(variables["SM_OUTPUT_DATA_DIR"])
    assert Path(variables["SM_OUTPUT_DIR"], "tensorboard").samefile(tmp_path / "out/logs")


@pytest.mark.parametrize("as_sagemaker", [False, True])
def test_a_container_gets_the_sagemaker_tree_and_keeps_its_code(tmp_path, as_sagemaker):
    context = context_in(tmp_path, cluster(ALL_PARTS[:2]), 1, {"epochs": 3})
    arrangement = arrange(context, in_container=True, as_sagemaker=as_sagemaker)
    assert arrangement.arguments == ["train"] * as_sagemaker
    assert not any(str(tmp_path) in value for value in arrangement.variables.values())
    assert not any(Path("/opt/ml/code").is_relative_to(mount.target) for mount in arrangement.mounts)
    assert all(mount.source.is_dir() for mount in arrangement.mounts)
    for variable, path, source in [
        ("SM_MODEL_DIR", "/opt/ml/model", "out/model"),
        ("AIP_MODEL_DIR", "/opt/ml/model/", "out/model"),
        ("AIP_CHECKPOINT_DIR", "/opt/ml/checkpoints/", "out/checkpoints"),
        ("AIP_TENSORBOARD_LOG_DIR", "/opt/ml/output/tensorboard/", "out/logs"),
        ("SM_OUTPUT_DATA_DIR", "/opt/ml/output/data", "out/data"),
        ("SM_CHANNEL_TRAIN", "/opt/ml/input/data/train", "train"),
    ]:
        assert arrangement.variables[variable] == path
        assert on_this_machine(arrangement, path) == (tmp_path / source, source != "train")

    config, writable = on_this_machine(arrangement, "/opt/ml/input/config")
    files = {file.stem: json.loads(file.read_text()) for file in config.iterdir()}
    assert not writable
    assert files["hyperparameters"] == {"epochs": "3"}
    assert files["inputdataconfig"]["train"]["TrainingInputMode"] == "File"
    assert files["resourceconfig"]["current_host"] == "algo-2"
    assert files["resourceconfig"]["hosts"] == ["algo-1", "algo-2"]

    on_this_machine(arrangement, "/opt/ml/output/failure")[0].write_text("no rows\n")
    assert failure_note(context.scratch) == "no rows"


@pytest.mark.parametrize(
    ("content", "note"),
    [(b"", None), (b" \n", None), (b"a\0\xff", "a\ufffd"), ("é".encode() * 5000, "é" * 1024)],
    ids=["empty", "blank", "binary", "long"],
)
def test_a_failure_note_is_short_text(tmp_path, content, note):
    context = context_in(tmp_path)
    assert failure_note(context.scratch) is None
    failure = Path(plain(context).variables["SM_OUTPUT_FAILURE"])
    assert failure_note(context.scratch) is None
    failure.write_bytes(content)
    assert failure_note(context.scratch) == note


@pytest.mark.parametrize("kind", ["link", "linked folder", "pipe", "folder"])
def test_only_a_regular_file_is_a_failure_note(tmp_path, kind):
    context = context_in(tmp_path)
    failure = Path(plain(context).variables["SM_OUTPUT_FAILURE"])
    (tmp_path / "failure").write_text("not the job's")
    match kind:
        case "link":
            failure.symlink_to(tmp_path / "failure")
        case "linked folder":
            failure.parent.rename(tmp_path / "moved")
            failure.parent.symlink_to(tmp_path)
        case "pipe":
            os.mkfifo(failure)
        case "folder":
            failure.mkdir()
    assert failure_note(context.scratch) is None


def test_the_nodes_other_variables_are_inherited():
    assert not any(map(is_never_inherited, ["PATH", "RANKING", "SMTP_HOST", "TF_CPP_MIN_LOG_LEVEL", "NCCL_DEBUG"]))


def test_a_sagemaker_script_learns(tmp_path):
    arrangement = plain(context_in(tmp_path, hyperparameters={"epochs": 30, "learning-rate": 0.05}))
    (tmp_path / "train/rows.csv").write_text("1,2\n2,4\n3,6\n")
    command = [sys.executable, SCRIPTS / "sagemaker_style.py", *arrangement.arguments]
    subprocess.run(command, env=os.environ | arrangement.variables, check=True)
    result = json.loads((tmp_path / "out/model/result.json").read_text())
    assert (result["epochs"], result["slope"]) == (30, pytest.approx(2))
