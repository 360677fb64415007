"""The small samples in `stored/`, which are never made anew. Those of whole runs are opened beside their packages."""

import math
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import TypeAdapter

import covey
from covey.coordinator.job_files import archive
from covey.coordinator.server import owner_of
from covey.coordinator.store import access, jobs, migrations
from covey.coordinator.store.database import Database
from covey.coordinator.tls import CertificateAuthority
from covey.core.storage.blobs import digest_of
from covey.core.values import codec
from covey.federated import Client
from covey.federated.journal import schema
from covey.federated.sites import read_sites
from covey.jobs import ScriptJob, job_file, options
from covey.node.owner import OwnerSettings
from covey.protocol import tokens
from covey.protocol.bundles import bundle, signing
from covey.protocol.job_files import url_outputs
from covey.protocol.messages import NodeTerms
from covey.protocol.parameters import JobParameters
from covey.protocol.pilots import Ticket
from covey.protocol.specs import FederatedSpec, Spec
from covey.protocol.states import JobKind
from covey.runtimes import catalogue

STORED, SOURCE = Path(__file__).with_name("stored"), Path(covey.__file__).parent
FILES = STORED / "files-1"


def test_each_format_has_a_sample_of_its_latest_version():
    declared = {
        str(path.relative_to(SOURCE)): int(found[1])
        for path in SOURCE.rglob("*.py")
        if (found := re.search(r"^(?:FORMAT|VERSION| +format: Literal.*) = (\d+)", path.read_text(), re.MULTILINE))
    }
    samples = {
        "core/values/codec.py": "value-{}",
        "protocol/bundles/bundle.py": "bundle-{}.zip",
        "elastic/header.py": "elastic-{}",
        "elastic/embedding/files.py": "table-{}.safetensors",
        "elastic/launcher/storage/queues.py": "shards-{}",
        "elastic/launcher/storage/history.py": "history-{}.json",
        "runtimes/ledger.py": "runtimes-{}",
        "coordinator/job_files/archive.py": "job-files-{}",
        "protocol/job_files/url_outputs.py": "out-url-{}",
        "protocol/parameters.py": "parameters-{}",
        "federated/journal/timeline.py": "timeline-{}.jsonl",
    }
    inside_deployments = {"node/identity.py": 2, "node/device/diary.py": 2}
    advice = "a new format, or a new version of one, needs a sample; see CONTRIBUTING.md"
    del declared["federated/lifecycle/report.py"]  # a report holds the code that reads it
    del declared["elastic/launcher/storage/plans.py"]  # a plan that cannot be read is made again
    assert {name: declared[name] for name in declared.keys() - samples.keys()} == inside_deployments, advice
    wanted = {f"run-{schema.VERSION}", f"deployment-{migrations.REVISION}"}
    wanted |= {sample.format(declared[name]) for name, sample in samples.items()}
    assert wanted <= {path.name for path in STORED.iterdir()}, advice


def test_each_sample_is_in_the_table_of_formats():
    table = (STORED.parents[1] / "CONTRIBUTING.md").read_text()
    assert [path.name for path in STORED.iterdir() if f"`{path.name}`" not in table] == []


def test_a_value_is_read_and_is_written_to_the_same_bytes():
    value = codec.load(STORED / "value-1")
    assert (value["json"], value[7]) == ([None, True, 1, 2.5, "é"], (b"\0\xff", -math.inf))
    assert value["rows"].tolist() == value["columns"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.isfortran(value["columns"])
    assert (value["brain"].dtype.name, value["brain"].tolist(), value["scalar"]) == ("bfloat16", [1.5, -2], 0.25)
    assert b"".join(codec.encode(value)) == (STORED / "value-1").read_bytes()  # seals and keys are named by digests


def test_a_bundle_is_unpacked_and_is_packed_to_the_same_digest(tmp_path):
    entry = bundle.unpack(STORED / "bundle-1.zip", app := tmp_path / "app")
    assert (entry, entry.read_text()) == (app / "app.py", "print('an app')\n")
    script = app / "tools/run.sh"
    assert os.access(script, os.X_OK)
    bundle.pack(app, [script, entry], entry, tmp_path / "again")
    assert digest_of(tmp_path / "again") == digest_of(STORED / "bundle-1.zip")


@pytest.mark.parametrize("name", ["federated", "federated-in-runtime", "custom", "elastic"])
def test_a_node_still_takes_a_signed_job_and_refuses_it_once_changed(name):
    """A new field of a spec, or a changed default, could alter what the signature of a queued job covers."""
    owner = OwnerSettings(
        NodeTerms(accept=list(JobKind), trust=signing.read_public_keys(STORED / "signed-1/signer.pub")), {}, False
    )

    def objection(text):
        spec = TypeAdapter(Spec).validate_json(text)
        is_federated = isinstance(spec, FederatedSpec)
        return owner.objection_to(spec.kind, spec.bundle) if is_federated else owner.objection_to_job(spec)

    text = (STORED / f"signed-1/{name}.json").read_text()
    assert objection(text) is None
    assert "signed by a key" in objection(text.replace(digest_of(STORED / "bundle-1.zip")[0], "0" * 64))


def test_a_coordinator_knows_its_claims_and_its_pilots(tmp_path):
    """The pilot is waiting in Slurm's queue with its ticket. The CA's key is left out, and the test puts one in."""
    folder = shutil.copytree(STORED / "engine-1", tmp_path / "stored")
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(*pem)
    (folder / "ca.key").write_bytes(key + (folder / "ca.pem").read_bytes())
    ticket = Ticket.model_validate_json((folder / "ticket.json").read_bytes())
    (credential,) = ticket.credentials.values()
    fingerprint = CertificateAuthority(folder).fingerprint
    assert (tokens.fingerprint_in(credential), owner_of(fingerprint)) == (fingerprint, "65e584ef")

    db = Database(f"sqlite:///{folder}/covey.db")
    ((job, _),), (pilot,) = db.run_now(jobs.unfinished), db.run_now(access.all_nodes)
    assert (job.scheduling.engine, job.scheduling.partition, job.scheduling.timeout) == ("slurm", "gpu", 7200)
    assert (pilot.pledge, pilot.pledge.job) == (ticket.pledge, job.id)
    assert db.run_now(access.find_token, tokens.hashed(credential)).name == pilot.name
    db.close()


def test_a_jobs_files_are_listed_from_a_coordinator_and_fetched_from_a_url(tmp_path):
    index = archive.read_index(STORED / "job-files-2/index.json")
    assert (index["work/a"].modified, index["replicas/worker-0/work/a"].replica) == (10**18, "worker-0")
    url = f"file://{STORED}/out-url-1"
    assert url_outputs.listing(url, "5ec8d27890", ["work"]).keys() == index.keys()
    assert url_outputs.fetch(url, list(index), str(tmp_path)) == []
    assert {name: digest_of(tmp_path / name)[0] for name in index} == {name: index[name].digest for name in index}
    assert (tmp_path / "work/a").stat().st_mtime_ns == 10**18


def test_a_record_of_a_jobs_parameters_tells_a_change():
    recorded, data = (STORED / "parameters-1").read_bytes(), {"the input train": "0badf00d"}
    JobParameters({"--lr": ["1"]}, data).check_against(recorded, "out")
    with pytest.raises(ValueError, match="--lr was 1 and is now 2"):
        JobParameters({"--lr": ["2"]}, data).check_against(recorded, "out")


def test_a_job_file_means_what_it_did():
    program, given = job_file.split(job_file.read(FILES / "job.toml"))
    scheduling, pools = options.scheduling_of(given), options.pools_of(given)
    assert isinstance(program, ScriptJob)
    assert (scheduling.timeout, scheduling.retries, scheduling.restart_job_on_worker_restart) == (7200, 2, True)
    assert [(pool.replicas, pool.cpu, pool.memory) for pool in pools.values()] == [(1, 1, 4 << 30), (2, 0.5, 4 << 30)]
    assert (given["args"], given["secrets"], given["env"]) == (["--epochs", 3], ["SAMPLE_KEY"], {"MODE": "quick"})
    assert (given["hyperparameters"], given["inputs"]) == ({"lr": 0.1}, {"train": str(FILES / "collections")})


def test_a_sites_file_means_what_it_did():
    sites = read_sites(FILES / "sites.toml")
    assert [(name, sites.config(index)["epochs"]) for index, name in enumerate(sites)] == [("north", 2), ("south", 3)]
    assert sites.describe() == "2 sites (46eeeccec6b5)"  # which a resumed run has to match


def test_a_runtimes_file_means_what_it_did():
    recipe = catalogue.read(FILES / "runtime.toml")
    assert recipe.digest == "8dc1ae433d56b7d586b352a38cf8c343f952bd84d939aadc1b20160b46457758"  # as ledgers have it
    assert recipe.templates() == ["2.9-gpu-py312", "2.9-gpu-py312-cu129-debian13-v{revision}"]
    assert (recipe.required, str(recipe.allow[0].until)) == (["sanity", "security", "all-reduce"], "2027-01-31")


def test_collections_give_what_they_did():
    sources = {"notes": FILES / "collections/notes", "steps": FILES / "collections/steps.db"}
    client = Client(config={"collections": sources})
    assert [(note["name"], note["data"]) for note in client.examples("notes")] == [("a.txt", b"first\n")]
    assert client.examples("steps", until="2026-06-01") == [{"time": "2026-01-01 08:00", "count": 10}]
    assert client.examples("steps", since="2026-06-01") == [{"time": 1798761600000, "count": 20}]
