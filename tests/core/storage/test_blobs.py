import hashlib
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import CoveyError
from covey.core.storage.blobs import PIECE_BYTES, BlobStore, CorruptTransfer, PartialBlob
from tests.processes import wait_until

LARGE = bytes(PIECE_BYTES + 1)


@settings(max_examples=30)
@given(st.lists(st.binary(), min_size=1), st.booleans())
def test_a_draft_goes_on_after_each_cut_and_shows_nothing_of_a_spare(tmp_path_factory, pieces, has_spare):
    blobs, whole = BlobStore(tmp_path_factory.mktemp("blobs")), b"".join(pieces)
    digest = hashlib.sha256(whole).hexdigest()
    if has_spare:
        blobs.put([LARGE])
        blobs.sweep(as_spares=True)
    for number, piece in enumerate(pieces, 1):
        with closing(PartialBlob(blobs.partial_path(digest), blobs)) as draft:
            assert draft.size == len(b"".join(pieces[: number - 1]))
            draft.write(piece)
            if number == len(pieces):
                draft.finish(blobs.path(digest), digest)
    assert {path.name: path.read_bytes() for path in blobs.folder.iterdir()} == {digest: whole}


def test_what_has_the_wrong_hash_is_dropped(tmp_path):
    with closing(PartialBlob(tmp_path / "draft")) as draft, pytest.raises(CorruptTransfer):
        draft.finish(tmp_path / "blob", "0" * 64)
    assert not list(tmp_path.iterdir())


def test_a_blob_with_another_name_is_never_written_over_and_spares_do_not_pile_up(tmp_path):
    blobs = BlobStore(tmp_path / "blobs")
    (tmp_path / "link").hardlink_to(blobs.path(blobs.put([LARGE])))
    blobs.sweep(as_spares=True)
    kept, _ = blobs.put([b"new"]), blobs.put([LARGE, b"unused"])
    assert (tmp_path / "link").read_bytes() == LARGE
    for _ in range(2):
        blobs.sweep({kept}, as_spares=True)
    wait_until(lambda: [path.name for path in blobs.folder.iterdir()] == [kept])


def test_a_digest_cannot_name_another_path(tmp_path):
    with pytest.raises(CoveyError):
        BlobStore(tmp_path).path("../" * 21 + "a")
