"""Bytes that come from another machine or program."""

import asyncio
import base64
import hashlib
import io
import json
import shutil
import struct
import zipfile
from datetime import UTC, datetime

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from covey.coordinator.devices.tpm import TpmRules, UntrustedEvidence
from covey.core.storage.blobs import BlobStore
from covey.core.values import codec
from covey.elastic.launcher.peers.connection import PeerConnection, PeerLost
from covey.elastic.messages.codec import encode
from covey.elastic.messages.peers import RankEnded, ToLeader
from covey.engines.slurm import SlurmEngine
from covey.federated import Mean, Quantize, TopK
from covey.federated.aggregate.layout import Layout
from covey.federated.fleet import Exchange, ExchangeTerms
from covey.federated.fleets.remote import reports
from covey.federated.position import RunPosition
from covey.federated.transforms.chain import TransformChain
from covey.protocol.bundles import bundle
from covey.protocol.devices.messages import TpmEvidence
from tests.fuzz.guard import as_text, fuzz, in_file, with_altered_header
from tests.fuzz.mutations import altered, damaged

MODEL = {"w": np.ones((2, 3), np.float32), "steps": np.int64(3), "rest": [1, 0.5, (np.ones((2, 2)).T,)]}


def encoded(value):
    return b"".join(codec.encode(value))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [None, Quantize(), TopK(0.5)], ids=repr)
@pytest.mark.parametrize("has_like", [True, False])
def test_a_report_is_taken_or_refused_by_name(tmp_path, step, has_like):
    like, value = Layout(MODEL, Mean.python_int), MODEL
    if step:
        packed = {name: np.ones_like(array) for name, array in step.packed_like(12).items()}
        value = {"packed": packed, "whole": [np.int64(3)]}
    terms = ExchangeTerms("a", RunPosition(0, 0, 0, 0), 2, like if has_like else None, Mean(), True, None, tmp_path)
    exchange = Exchange(terms, TransformChain((step,) if step else (), like).around((MODEL,), {}), [], {}, 1, "a")
    valid = [encoded({"weight": 1, "metrics": {"loss": 0.5, "all": np.ones(2)}}), encoded(value)]

    def read(parts):
        summary, inline = (base64.b64encode(part).decode() for part in parts)
        report = {"failure": None, "summary": summary, "value": {"inline": inline}, "state": None}
        return reports.read(exchange, 0, report, BlobStore(tmp_path))

    def mutate(parts, rng):
        at = rng.random() < 0.7
        return [with_altered_header(part, rng) if number == at else part for number, part in enumerate(parts)]

    assert read(valid).failure is None
    fuzz(read, [valid], mutate, refusals=(), count=20)


def test_a_bundle_is_unpacked_or_refused(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip:
        zip.comment = b'{"format": 1, "entry": "a.py"}'
        for name in ("a.py", "b/é"):
            with zip.open(zipfile.ZipInfo(name), "w", force_zip64=name != "a.py") as member:
                member.write(b"content")

    def unpack(path):
        shutil.rmtree(tmp_path / "app", ignore_errors=True)
        assert bundle.unpack(path, tmp_path / "app", durable=False).is_file()

    fuzz(in_file(tmp_path / "zip", unpack), [archive.getvalue()])
    assert {path.name for path in tmp_path.iterdir()} <= {"app", "zip"}


def test_a_line_from_a_launcher_is_read_or_cuts_the_wire():
    async def receive(data):
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        assert isinstance(await PeerConnection(reader, None, None).receive(ToLeader), ToLeader)

    with asyncio.Runner() as runner:
        fuzz(lambda data: runner.run(receive(data)), [encode(RankEnded(0, (1, 2))) + b"\n"], refusals=PeerLost)


def test_whatever_squeue_says_is_read(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda name: name)
    slurm = SlurmEngine("owner")

    def look(text):
        slurm._ask = lambda *_: text
        return slurm.look()

    valid = [f"{slurm._prefix}a-1|12|{rest}|\n" for rest in ("FAILED|256|None", "PENDING|0|Priority", "TIMEOUT|0:0|")]
    assert all(map(look, valid))
    fuzz(look, valid, as_text, refusals=())


def test_evidence_of_a_tpm_is_believed_or_distrusted():
    """The quote is signed after its damage, as a device with a key of its own making could."""

    def sized(data):
        return len(data).to_bytes(2) + data

    maker, signer = ec.derive_private_key(1, ec.SECP256R1()), ec.derive_private_key(2, ec.SECP256R1())
    name, dates = x509.Name.from_rfc4514_string("CN=maker"), [datetime(year, 1, 1, tzinfo=UTC) for year in (2000, 2999)]
    root, certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(maker, hashes.SHA256())
        for key in (maker, rsa.generate_private_key(65537, 2048))
    )
    point = signer.public_key().public_numbers()
    key = bytes.fromhex("0023 000b 00050072 0000 0010 0018 000b 0003 0010")
    key += sized(point.x.to_bytes(32)) + sized(point.y.to_bytes(32))
    quote = bytes.fromhex("ff5443478018") + sized(b"signer") + sized(b"binding") + bytes(25)
    quote += bytes.fromhex("00000001 000b 03 010000") + sized(hashlib.sha256(bytes(32)).digest())

    def verify(parts):
        signature = signer.sign(parts["quote"], ec.ECDSA(hashes.SHA256()))
        evidence = TpmEvidence.model_construct(**parts, signature=signature, pcrs={0: "00" * 32})
        TpmRules([root], {0: {"00" * 32}}).verify(evidence, b"binding").seal(b"secret")

    def mutate(parts, rng):
        part = rng.choice(list(parts))
        return parts | {part: damaged(parts[part], rng)}

    valid = {"certificate": certificate.public_bytes(serialization.Encoding.DER), "key": sized(key), "quote": quote}
    fuzz(verify, [valid], mutate, refusals=UntrustedEvidence)


@pytest.mark.services
def test_a_snapshot_is_read_or_refused(tmp_path):
    import torch

    from covey.elastic.training.snapshot import Snapshot, SnapshotPlan

    draft = SnapshotPlan({"model": torch.nn.Linear(2, 1).state_dict(), "rest": (b"a", {1}, np.ones(2), torch.int8)})
    valid = bytearray(draft.size)
    draft.write(memoryview(valid))

    def read(path):
        with path.open("rb") as file:
            snapshot = Snapshot(file.fileno())
            return list(map(snapshot.read, snapshot.names()))

    def mutate(data, rng):
        if rng.random() < 0.3:
            return damaged(data, rng)
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        about = header["__metadata__"]
        if rng.random() < 0.7:
            about["covey"] = json.dumps(altered(json.loads(about["covey"]), rng))
        else:
            header = altered(header, rng)
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    pinned = [b"\xff" * 16, valid.replace(b"[16, 24]", b"[-999,0]"), valid.replace(b"cpu", b"cpv")]
    assert valid not in pinned
    fuzz(in_file(tmp_path / "snapshot", read), [bytes(valid)], mutate, pinned=pinned)
