"""A running job replaces its files while others read them."""

import asyncio
import hashlib

import pytest
from fastapi import HTTPException

from covey.coordinator.api.routes.blobs import Download
from covey.coordinator.home import CoordinatorFolder
from covey.coordinator.job_files.archive import Archive
from covey.coordinator.job_files.file_locks import FileLocks, LockHolder
from covey.core.errors import Damaged
from covey.protocol.stored_files import FileUpdate, StoredFile, Writer


def store(archive, name, data):
    digest, blobs = hashlib.sha256(data).hexdigest(), archive.blobs("job")
    blobs.folder.mkdir(parents=True, exist_ok=True)
    blobs.path(digest).write_bytes(data)
    asyncio.run(archive.change("job", {name: FileUpdate(StoredFile(digest, 0))}, Writer("primary")))
    return digest


def test_a_file_that_is_replaced_after_it_was_listed_is_found_anew(tmp_path):
    archive = Archive(CoordinatorFolder(tmp_path))
    old = store(archive, "checkpoint", b"old")
    assert asyncio.run(archive.find("job", "checkpoint", old)).size == 3
    newer = store(archive, "checkpoint", b"newer")
    assert [asyncio.run(archive.find("job", "checkpoint", digest)).size for digest in (None, newer)] == [5, 5]
    assert [path.name for path in archive.blobs("job").folder.iterdir()] == [newer]


def test_no_blob_is_deleted_on_the_word_of_a_damaged_index(tmp_path):
    archive = Archive(CoordinatorFolder(tmp_path))
    digest, index = store(archive, "model/a", b"weights"), tmp_path / "jobs/job/files/index.json"
    index.write_bytes(index.read_bytes().replace(digest.encode(), digest[::-1].encode()))
    asyncio.run(archive.close("job"))
    with pytest.raises(Damaged, match=r"index\.json"):
        store(archive, "model/b", b"more")
    assert archive.blobs("job").path(digest).exists()


def test_a_lock_on_a_name_keeps_other_writers_out_until_it_is_given_up_or_its_replica_is_gone():
    locks, live = FileLocks(), {"a", "b"}

    def take(replica, *names):
        return locks.take("job", LockHolder("node", replica, "model"), names, lambda holder: holder.replica in live)

    assert (take("a", "x", "y"), take("b", "y", "z"), take("b", "z")) == (True, False, True)
    assert (take("a"), take("b", "y"), take("a", "y")) == (True, True, False)
    live.remove("b")
    assert take("a", "y")


def test_a_download_that_has_begun_outlives_its_file_and_a_later_one_is_not_found(tmp_path):
    path = tmp_path / "blob"
    path.write_bytes(b"whole")
    sent = []

    async def send(message):
        path.unlink(missing_ok=True)
        sent.append(message.get("body", b""))

    def download():
        asyncio.run(Download(path)({"type": "http", "method": "GET", "headers": []}, asyncio.Event().wait, send))

    download()
    assert b"".join(sent) == b"whole"
    with pytest.raises(HTTPException, match="404"):
        download()


def test_a_runs_output_keeps_the_digest_that_it_was_written_with(tmp_path):
    home = CoordinatorFolder(tmp_path)
    home.job("1a").run.mkdir(parents=True)
    (home.job("1a").run / "model.safetensors").write_text("flipped since")
    archive = Archive(home)
    archive.record_run("1a", {"model.safetensors": "0" * 64})
    asyncio.run(archive.close("1a"))
    assert asyncio.run(archive.index("1a"))["model.safetensors"].digest == "0" * 64
