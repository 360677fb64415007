import subprocess

import pytest

from covey.core.errors import UsageError
from covey.protocol.bundles.signing import read_public_keys, sign, verify

DIGEST = "ab" * 32

pytestmark = pytest.mark.services  # the keys come from the real ssh-keygen


def keygen(path, kind="ed25519", passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-a", "1", "-C", "a b", "-f", path], check=True)
    return path, path.with_suffix(".pub")


def test_a_signature_holds_for_its_digest_and_signer_alone(tmp_path):
    private, public = keygen(tmp_path / "key")
    signer, signature = sign(DIGEST, private)
    assert read_public_keys(public) == [signer] == [public.read_text().removesuffix(" a b\n")]
    assert verify(DIGEST, signer, signature)
    assert not verify("cd" * 32, signer, signature)
    assert not verify(DIGEST, sign(DIGEST, keygen(tmp_path / "other")[0])[0], signature)
    for junk in ("", "é", "\ud800", "AAAA", "ssh-ed25519 AAAA", signer[:-4], None):
        assert not verify(DIGEST, junk, signature)
        assert not verify(DIGEST, signer, junk)
        assert not verify(junk, signer, signature)


def test_a_list_of_keys_may_be_untidy(tmp_path):
    one, two = (read_public_keys(keygen(tmp_path / name)[1])[0] for name in "ab")
    path = tmp_path / "trusted"
    path.write_bytes(f'\ufeff# ours\r\n\r\n  {one} ssh-rsa x\r\nno-pty,command="a b" {two}\r\n{one}'.encode())
    assert read_public_keys(path) == [one, two]
    for text, message in (("# nobody\n", "no keys"), (f"{one}\n{two[:-8]}", "line 2"), ("hello", "line 1")):
        path.write_text(text)
        with pytest.raises(UsageError, match=message):
            read_public_keys(path)


def test_the_wrong_file_is_explained(tmp_path):
    private, public = keygen(tmp_path / "locked", passphrase="a passphrase")
    other, other_public = keygen(tmp_path / "other", "ecdsa")
    for path, message in ((private, "passphrase"), (public, "public key"), (other, "Ed25519"), (tmp_path, "read")):
        with pytest.raises(UsageError, match=message):
            sign(DIGEST, path)
    for path, message in ((private, "private key"), (other_public, "ecdsa-sha2")):
        with pytest.raises(UsageError, match=message):
            read_public_keys(path)
