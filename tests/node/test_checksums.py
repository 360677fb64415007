"""No flipped bit in a small stored file is ever used."""

import random
from contextlib import closing
from pathlib import Path

import pytest

from covey.coordinator.tls import CertificateAuthority
from covey.core.errors import CoveyError, Damaged
from covey.core.storage import files
from covey.node import identity
from covey.node.device.diary import Diary, PendingResult
from covey.protocol.messages import TaskReport
from covey.runtimes.ledger import FolderLedger

STORED = Path(__file__).parents[1] / "stored"


def assert_refused_or_unchanged(path, read, flips=400):
    whole, expected, rng, refusals = path.read_bytes(), read(), random.Random(0), []
    for bit in rng.sample(range(8 * len(whole)), flips):
        spoiled = bytearray(whole)
        spoiled[bit // 8] ^= 1 << bit % 8
        path.write_bytes(spoiled)
        try:
            assert read() == expected, bit
        except CoveyError as error:
            refusals.append(str(error))
    assert len(refusals) > flips * 0.8
    assert all(f"{path} is damaged" in refusal for refusal in refusals)


def test_a_nodes_identity(tmp_path):
    me = identity.NodeIdentity(server="https://hub:1", name="nörth", credential="covey_ab", joined=True, key="ab" * 32)
    identity.write(tmp_path / "node.json", me)
    assert_refused_or_unchanged(
        tmp_path / "node.json", lambda: identity.establish(tmp_path, None, None, None, None, as_device=True), 1500
    )


def test_a_runtimes_ledger(tmp_path):
    (tmp_path / "tiny.json").write_bytes((STORED / "runtimes-2/tiny.json").read_bytes())
    assert FolderLedger(tmp_path).history("tiny").entries == FolderLedger(STORED / "runtimes-1").history("tiny").entries
    assert_refused_or_unchanged(tmp_path / "tiny.json", lambda: FolderLedger(tmp_path).history("tiny").entries)


def test_a_coordinators_key(tmp_path):
    def read():
        authority = CertificateAuthority(tmp_path)
        return authority.fingerprint, authority._key.private_numbers()

    read()
    assert_refused_or_unchanged(tmp_path / "ca.key", read)


@pytest.mark.parametrize("size", [0, 1, 600_000])
def test_a_file_with_a_trailer(tmp_path, size):
    def read():
        with path.open("rb") as file:
            return files.verified_size(file)

    path = tmp_path / "state"
    files.write(path, files.with_checksum([bytes(size)]), durable=False)
    assert read() == size
    assert_refused_or_unchanged(path, read, 50)
    path.write_bytes(b"")
    with pytest.raises(Damaged):
        read()


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data.replace(b"the-job", b"the-jOb")])
def test_a_devices_diary_is_set_aside(tmp_path, spoil):
    path = tmp_path / "device.db"
    with closing(Diary(path)) as diary:
        diary.record(
            PendingResult(task="t", job="the-job", opening="o", round=1, has_sequel=False, report=TaskReport()), 1
        )
    with closing(Diary(path)) as diary:
        assert (diary.damage, diary.pending_result().job) == (None, "the-job")
    spoiled = spoil(path.read_bytes())
    path.write_bytes(spoiled)
    with closing(Diary(path)) as diary:
        assert "damaged" in diary.damage
        assert diary.pending_result() is None
    assert (tmp_path / "device.damaged").read_bytes() == spoiled
    with closing(Diary(path)) as diary:
        assert diary.damage is None
