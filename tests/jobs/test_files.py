"""What a job writes comes back, to those who may see it, and as it was written."""

import hashlib
import os
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import Damaged, UsageError
from covey.core.storage import files
from covey.core.storage.blobs import BlobStore
from covey.jobs import ScriptJob
from covey.protocol.bundles import bundle
from covey.protocol.client.link import Rejected
from covey.protocol.job_files import earlier_files, working_names
from tests.cluster import Cluster, in_small_mount
from tests.conftest import Command
from tests.jobs.harness import PUPPET, Harness, aim_at
from tests.processes import wait_until

pytestmark = pytest.mark.xdist_group("job-files")  # so that the site is started once


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A coordinator that takes files of up to 1 MB, and one node."""
    command = Command(tmp_path_factory.mktemp("files"))
    cluster = Cluster(command).start_server("--max-upload=1M")
    Harness(cluster, None).node("n0", "--accept=elastic")
    yield cluster
    command.close()
    assert "Traceback" not in cluster.log("n0") + cluster.log("server")


@pytest.fixture
def here(site, monkeypatch):
    aim_at(site, monkeypatch)
    harness = Harness(site, ScriptJob(PUPPET))
    yield harness
    harness.close()


def texts(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and ".covey" not in str(path))
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def blob(cluster, job, text):
    return cluster.home / "jobs" / job.id / "files/blobs" / hashlib.sha256(text.encode()).hexdigest()


def saved(cluster, job, token=None):
    return [output["name"] for output in cluster.api("GET", f"/v1/jobs/{job.id}/outputs", token=token)]


def test_working_files_come_back_to_the_submitter_and_what_is_too_large_stays_on_the_node(here, tmp_path):
    (train := tmp_path / "train").mkdir()
    (train / "rows.csv").write_text("1")
    job = here.submit(
        """
        Path(os.environ["SM_CHANNEL_TRAIN"], "scaler.pkl").write_text("fitted")
        os.makedirs("a/b")
        Path("a/b/model.pt").write_text("weights")
        os.utime("a/b/model.pt", (1000, 1000))
        Path("large.pt").write_bytes(bytes(2 << 20))
        (model / "public").write_text("for all")
        """,
        inputs={"train": train},
        out=tmp_path / "out",
    )
    job.wait(quiet=True)
    assert texts(job.out) == {"work/a/b/model.pt": "weights", "model/public": "for all"}
    assert (job.out / "work/a/b/model.pt").stat().st_mtime == 1000
    assert (job.out / "work").stat().st_mode & 0o077 == 0
    assert (job.out / "model").stat().st_mode == train.stat().st_mode
    kept = here.cluster.covey.folder / "n0/kept" / job.id
    assert "as past a limit: large.pt" in job.logs()
    assert (str(kept) in job.logs(), (kept / "large.pt").stat().st_size) == (True, 2 << 20)
    assert "as written to the job's inputs: train/scaler.pkl. Node" in job.logs()
    assert texts(kept / "_inputs") == {"train/scaler.pkl": "fitted"}

    viewer, digest = here.cluster.token("viewer"), blob(here.cluster, job, "weights").name
    assert saved(here.cluster, job, viewer) == ["model/public"]
    assert len(saved(here.cluster, job, here.cluster.token("submitter"))) == 2
    for path in ("work/a/b/model.pt", f"model/public?digest={digest}", f"other?digest={digest}"):
        with pytest.raises(Rejected):
            here.cluster.api("GET", f"/v1/jobs/{job.id}/outputs/{path}", token=viewer)


def test_files_above_the_working_folder_come_back_and_are_there_on_a_resume(here, tmp_path):
    code = """
        for folder in ("../save/objects", "../../out", "_up"):
            os.makedirs(folder, exist_ok=True)
            with open(f"{folder}/m.pkl", "a") as file:
                file.write(folder[-1])
    """
    for _ in range(2):
        here.submit(code, out=tmp_path, resume=True).wait(quiet=True)
    expected = {"work/_up/save/objects/m.pkl": "ss", "work/_up/_up/out/m.pkl": "tt", "work/_up_/m.pkl": "pp"}
    assert texts(tmp_path) == expected


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 3), st.lists(st.sampled_from(["_up", "_up_", "_up__", "_upper", "a"]), min_size=1, max_size=3))
def test_each_path_from_the_working_folder_has_a_name_of_its_own(levels, parts):
    name = working_names.name_of(path := "/".join([*[".."] * levels, *parts]))
    assert (working_names.path_of(name), files.stays_inside(name)) == (path, True)


def test_a_resumed_job_goes_on_from_the_files_of_the_job_before(here, tmp_path):
    code = """
        if not os.path.exists("a/snapshot.pt"):
            os.mkdir("a")
            (checkpoints / "step").write_text("7")
            Path("empty").touch()
            Path("a/snapshot.pt").write_text("first")
            os.utime("a/snapshot.pt", (1000, 1000))
            print("saved")
            until("never")
        (model / "seen").write_text(f"{os.path.getmtime('a/snapshot.pt')} {(checkpoints / 'step').read_text()}")
        Path("a/snapshot.pt").write_text(Path("a/snapshot.pt").read_text() + " second")
    """
    out = tmp_path / "out"
    first = here.submit(code, out=out)
    here.see(first, "saved")
    with pytest.raises(UsageError, match=f"first run `covey cancel {first.id}`"):
        here.submit(code, out=out, resume=True)
    first.cancel()
    with pytest.raises(UsageError, match="the hyperparameter lr is new"):
        here.submit(code, out=out, resume=True, hyperparameters={"lr": 5})

    (out / "work/puppet.py").write_text("raise SystemExit('older than the code that is sent')")
    os.utime(out / "work/puppet.py", (1000, 1000))
    here.submit(code, out=out, resume=True).wait(60, quiet=True)
    (out / "work/puppet.py").unlink()
    assert texts(out) == {
        "work/a/snapshot.pt": "first second",
        "work/empty": "",
        "checkpoints/step": "7",
        "model/seen": "1000.0 7",
    }


@pytest.mark.parametrize("times", ["", "[]", '{"work/a": "1"}', '{"work/b": 1}', '{"times.json": 1}'])
def test_a_bundle_of_earlier_files_with_a_wrong_list_is_refused(tmp_path, times):
    (tmp_path / "work").mkdir()
    (paths := [tmp_path / "work/a", tmp_path / "times.json"])[0].touch()
    paths[1].write_text(times)
    bundle.pack(tmp_path, paths, paths[1], tmp_path / "bundle")
    with pytest.raises(UsageError, match="the bundle of the earlier job's files"):
        earlier_files.unpack(tmp_path / "bundle", BlobStore(tmp_path / "blobs"))


@pytest.mark.parametrize("to_url", [False, True])
def test_the_outputs_of_every_sagemaker_host_are_kept(here, tmp_path, to_url):
    job = here.submit(
        """
        if not primary:
            until("the primary has ended")
        Path(os.environ["SM_OUTPUT_DATA_DIR"], "score").write_text(replica)
        Path(os.environ["SM_OUTPUT_DIR"], f"{replica}.txt").write_text("note")
        (model / "weights").write_text(replica)
        Path("same").write_text("for both")
        Path("count").write_text("1" if primary else Path("count").read_text() + "2")
        Path("draft").write_text(replica)
        os.replace("draft", "renamed")
        """,
        replicas=2,
        grace=60,
        out=f"file://{tmp_path}/out" if to_url else tmp_path / "out",
    )
    wait_until(lambda: (job.reason or "").startswith("stopping"), 60)
    here.open("the primary has ended")
    job.wait(quiet=True)
    assert not list(tmp_path.glob("out/.versions*"))
    assert texts(tmp_path / "out") == {
        "model/weights": "primary",
        "replicas/worker-0/model/weights": "worker-0",
        "work/same": "for both",
        "work/count": "12",
        "work/renamed": "primary",
        "replicas/worker-0/work/renamed": "worker-0",
        "data/score": "primary",
        "replicas/worker-0/data/score": "worker-0",
        "data/output/primary.txt": "note",
        "data/output/worker-0.txt": "note",
    }


@pytest.mark.services
def test_replicas_here_that_save_to_one_name_at_once_each_keep_a_whole_file(covey):
    import safetensors.torch
    import torch

    script = """
        import os, safetensors.torch, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        torch.save(weights := {"w": torch.full([1 << 20], dist.get_rank())}, "last.pt")
        safetensors.torch.save_file(weights, os.environ["SM_MODEL_DIR"] + "/m")
        dist.barrier()
        dist.destroy_process_group()
    """
    covey("submit", covey.write("train.py", script), "--replicas=2", "--cpu=0.5", "--out=out")
    here, aside = covey.folder, covey.folder / "out/replicas/worker-0"
    saved = [torch.load(folder / "last.pt") for folder in (here, aside / "work")]
    saved += [safetensors.torch.load_file(folder / "model/m") for folder in (here / "out", aside)]
    assert [weights["w"].unique().item() for weights in saved] == [0, 1, 0, 1]


@pytest.mark.services
def test_a_job_does_not_succeed_without_the_outputs_of_a_worker_that_has_finished(here):
    code = "primary or Path(os.environ['SM_OUTPUT_DATA_DIR'], 'large').write_bytes(bytes(2 << 20))"
    job = here.submit(code, replicas=2, grace=60)
    assert here.end(job) == "failed"
    assert job.reason.startswith("worker-0 has finished, but its outputs could not be saved")


@pytest.mark.services
def test_after_the_primary_an_idle_worker_is_stopped_and_those_that_compute_or_write_are_not(here, capsys):
    code = """
        if replica == "worker-1":
            while not Path(os.environ["SM_CHANNEL_GATES"], "go").exists():
                Path(sys.argv[0]).read_bytes()
            (model / "computed").write_text("whole")
        elif replica == "worker-2":
            with open("shard.bin", "w") as file:
                time.sleep(5)
                file.write("whole")
        elif not primary:
            with open("train.log", "w"):
                until("never")
    """
    job = here.submit(code, replicas=4, cpu=0.5, grace=2)
    wait_until(lambda: [one["cause"] for one in here.shown(job)["replicas"]][1:2] == ["stopped"], 60)
    here.open("go")
    job.wait()
    assert "the job stopped worker-0 after its primary had finished" in capsys.readouterr().err
    found = texts(job.pull(here.gates / "out")[0].parents[1])
    assert found == {"model/computed": "whole", "work/shard.bin": "whole", "work/train.log": ""}


def test_a_sagemaker_script_waits_for_every_host_and_fails_with_one(here, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\nif os.environ['SM_CURRENT_HOST_RANK'] == '1':\n    time.sleep(1.2)\n    raise SystemExit(3)"
    )
    job = ScriptJob(tmp_path / "train.py").submit(replicas=2, grace=0)
    assert (here.end(job), "worker-0 exited with status 3" in job.reason) == ("failed", True)


@pytest.mark.parametrize(
    "verb", ["submit --replicas=2", pytest.param("launch --nproc-per-node=2", marks=pytest.mark.services)]
)
def test_user_signals_reach_every_worker_through_the_command_that_follows_the_job(here, tmp_path, verb):
    (tmp_path / "train.py").write_text(
        "import signal, time\nunheard = {signal.SIGUSR1, signal.SIGUSR2}\n"
        "for number in unheard: signal.signal(number, lambda number, _: unheard.remove(number))\n"
        "print('ready', flush=True)\nwhile unheard: time.sleep(0.02)"
    )
    command = here.cluster.covey.start(*verb.split(), tmp_path / "train.py", env=here.cluster.env)
    ready = 0
    while ready < 2:
        ready += next(command.stderr).count("ready")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        command.send_signal(number)
    assert command.wait(60) == 0


def test_a_pull_names_the_damaged_and_the_missing_and_fetches_the_rest(here, tmp_path):
    job = here.submit("for name in ('flipped', 'cut', 'gone', 'whole'): (model / name).write_text(name)")
    job.wait(quiet=True)
    blob(here.cluster, job, "flipped").write_text("flopped")
    blob(here.cluster, job, "cut").write_text("")
    blob(here.cluster, job, "gone").unlink()
    said = here.cluster("pull", job.id, "--out", tmp_path / "out", status=1).stderr
    assert "damaged or missing, and were not fetched: model/cut, model/flipped, model/gone." in said
    assert texts(tmp_path / "out") == {"model/whole": "whole"}

    index = here.cluster.home / "jobs" / job.id / "files/index.json"
    index.write_bytes(index.read_bytes().replace(b"model/whole", b"model/whale"))
    with pytest.raises(Damaged, match=r"index\.json, is damaged"):
        job.pull(tmp_path / "again")
    index.unlink()
    with pytest.raises(Damaged, match=r"index\.json, is damaged: it has gone missing"):
        job.pull(tmp_path / "again")


def test_a_federated_runs_sub_folders_are_pulled_and_checked(site, tmp_path):
    (app := tmp_path / "app.py").write_text(
        "from covey.federated import App\napp = App()\n@app.server\ndef main(run):\n"
        "    (run.out / 'a/b').mkdir(parents=True)\n"
        "    (run.out / 'a/link').symlink_to('../journal')\n"
        "    for name in ('one', 'two'): (run.out / 'a/b' / name).write_text(name)\n"
        "    import os; os.mkdir('../save'); open('../save/m', 'w').write('above')\n"
    )
    if "federated" not in site.nodes:
        site.start_node("federated")
    site("wait", id := site.submit(app, "--clients=1"))
    wait_until((site.home / "jobs" / id / "files/indexed").exists)
    (site.home / "jobs" / id / "run/a/b/two").write_text("twO")
    assert "were not fetched: a/b/two." in site("pull", id, "--out", tmp_path / "out", status=1).stderr
    below = {name: text for name, text in texts(tmp_path / "out").items() if "/" in name}
    assert below == {"a/b/one": "one", "_up/save/m": "above"}
    viewer = site.token("viewer")
    seen = [output["name"] for output in site.api("GET", f"/v1/jobs/{id}/outputs", token=viewer)]
    assert ("report.html" in seen, "a/b/one" in seen) == (True, False)
    with pytest.raises(Rejected, match="needs the role submitter"):
        site.api("GET", f"/v1/jobs/{id}/outputs/a/b/one", token=viewer)
    for name in ("journal/journal.db", "a/link/journal.db", "_up/run/journal/journal.db", "_up/_up/_up/admin.token"):
        with pytest.raises(Rejected, match="has no output"):
            site.api("GET", f"/v1/jobs/{id}/outputs/{name}")


def test_another_jobs_out_url_is_refused_unless_it_is_resumed(here, tmp_path):
    code = """
        for path in (checkpoints / "count", Path("count")):
            path.write_text(path.read_text() + "i" if path.exists() else "i")
        until("go")
    """
    first = here.submit(code, out=(url := f"file://{tmp_path}/out"))
    with pytest.raises(ValueError, match=f"job {first.id} writes to that `out`"):
        here.submit(code, out=f"{url}/")
    here.open("go")
    assert here.end(first) == "succeeded"
    second = here.submit(code, out=url, retries=99)
    assert (here.end(second), here.starts(second)) == ("failed", [])
    assert f"holds the files of job {first.id}; go on from them with --resume" in second.reason
    assert f"are job {first.id}'s" in here.cluster("pull", second.id, "--out", tmp_path / "copy", status=1).stderr
    changed = here.submit(code, out=url, resume=True, env={"RATE": "5"})
    assert (here.end(changed), "the variable RATE is new" in changed.reason) == ("failed", True)
    assert here.end(here.submit(code, out=url, resume=True)) == "succeeded"
    assert texts(tmp_path / "out") == {"checkpoints/count": "ii", "work/count": "ii"}


@pytest.mark.services
@pytest.mark.parametrize("damaged", ["3", "config"])
def test_on_another_node_a_job_finds_its_files_with_their_times_less_a_damaged_checkpoint(harness, damaged):
    harness.node("n0")
    job = harness.submit(
        """
        if attempt > 1:
            found = sorted(Path("ckpt").iterdir(), key=os.path.getmtime)
            sys.exit(print("found", [(path.name, os.path.getmtime(path)) for path in found]))
        os.mkdir("ckpt")
        for epoch in (1, 2, 3):
            Path(f"ckpt/epoch-{epoch}").write_text(str(epoch))
            os.utime(f"ckpt/epoch-{epoch}", (epoch, epoch))
        (checkpoints / "config").write_text("config")
        until("never")
        """
    )
    wait_until(lambda: len(saved(harness.cluster, job)) == 4, 60)
    blob(harness.cluster, job, damaged).write_text("x")
    harness.node("n1")
    harness.cluster.nodes["n0"].send_signal(signal.SIGTERM)
    if damaged == "config":
        assert harness.end(job) == "failed"
        assert "the saved copy of checkpoints/config is damaged" in job.reason
    else:
        assert harness.end(job) == "succeeded"
        assert "is damaged, so the job goes on without work/ckpt/epoch-3" in job.logs()
        assert "found [('epoch-1', 1.0), ('epoch-2', 2.0)]" in job.logs()
        assert len(job.pull(harness.cluster.covey.folder / "out")) == 3


@pytest.mark.services
def test_damaged_code_or_secrets_fail_the_job_by_name(own_harness):
    harness = own_harness
    code, secrets = harness.submit("pass", retries=99), harness.submit("pass", secrets={"KEY": "value"}, retries=99)
    for path in (
        *(harness.cluster.home / "jobs").glob(f"{code.id}/blobs/*"),
        harness.cluster.home / "jobs" / secrets.id / "secrets.json",
    ):
        spoilt = path.read_bytes().replace(b"value", b"valve").replace(b"puppet", b"poppet")
        path.unlink()  # the two jobs share one copy of their code
        path.write_bytes(spoilt)
    harness.node("n0")
    assert (harness.end(code), harness.end(secrets)) == ("failed", "failed")
    assert "the job's code or inputs" in code.reason
    assert "secrets.json, is damaged" in secrets.reason


def test_a_config_goes_with_its_script_and_a_failure_names_a_file_that_did_not(here, tmp_path):
    (tmp_path / "config.yaml").write_text("epochs: 3")
    (tmp_path / "rows.csv").write_text("1")
    (tmp_path / "train.py").write_text(
        "import pathlib\nprint(open('config.yaml').read())\n[open(name) for name in ['rows.csv']]"
    )
    job = ScriptJob(tmp_path / "train.py").submit()
    assert (here.end(job), job.logs().startswith("epochs: 3\n")) == ("failed", True)
    assert job.reason.splitlines()[-1].startswith("rows.csv was not sent with the job")


@pytest.mark.parametrize("call", ["read(None)", "run.gather(read.bind())"])
def test_a_federated_apps_failure_names_a_file_that_was_not_sent(site, tmp_path, call):
    (tmp_path / "labels.json").write_text("[]")
    (tmp_path / "config.yaml").write_text("")
    (tmp_path / "app.py").write_text(
        "from pathlib import Path\nfrom covey.federated import App\napp = App()\n@app.task\ndef read(client):\n"
        "    for name in ('config.yaml', 'labels.json'): Path(__file__).with_name(name).read_text()\n"
        f"@app.server\ndef main(run):\n    {call}\n"
    )
    if "federated" not in site.nodes:
        site.start_node("federated")
    assert "were not sent: labels.json. " in site("run", tmp_path / "app.py", "--clients=1", status=1).stderr


@pytest.mark.services
def test_a_replica_waits_for_room_on_its_nodes_disk(harness, tmp_path):
    (tmp_path / "n0").mkdir()
    harness.node("n0", prefix=in_small_mount(tmp_path / "n0", 2))
    filler = Path(f"/proc/{harness.cluster.nodes['n0'].pid}/root{tmp_path}/n0/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(3 << 20))
    job = harness.submit("Path('m').write_text('weights')")
    wait_until(lambda: job.state == "starting", 60)
    with pytest.raises(TimeoutError):
        job.wait(2, quiet=True)
    filler.unlink()
    assert (harness.end(job), harness.starts(job), saved(harness.cluster, job)) == (
        "succeeded",
        ["primary 1"],
        ["work/m"],
    )


@pytest.mark.services
@pytest.mark.parametrize("name", ["podman", "docker"])
def test_an_images_own_user_goes_on_with_what_it_has_changed_in_its_workdir(covey, request, name):
    engine = request.getfixturevalue(name)
    recipe = f"FROM {engine.image}\nRUN mkdir /app /save && echo 0 >/app/n && touch /app/code\n"
    image = engine.build(f"{recipe}RUN chown -R 1234 /app /save\nUSER 1234\nWORKDIR /app")
    script = (
        "N=$COVEY_ATTEMPT; mkdir -p d; for f in n /tmp/t ../save/m; do echo $N >>$f; done; echo a >d/$N; [ $N = 2 ]"
    )
    covey("submit", "--image", image, "--command=sh -c", "--retries=1", "--out=out", "--", script, env=engine.env)
    assert texts(covey.folder / "out") == {
        "work/n": "0\n1\n2\n",
        "work/d/1": "a\n",
        "work/d/2": "a\n",
        "work/_up/save/m": "1\n2\n",
    }
