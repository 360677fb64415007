import os

from hypothesis import given
from hypothesis import strategies as st

from covey.core.secrets.redaction import Redactor
from covey.node.replicas.claims import AcceleratorLock
from covey.node.replicas.log import LogStream


@given(st.lists(st.text("ab", min_size=4, max_size=6), max_size=3), st.lists(st.text("aabbc", max_size=9), max_size=8))
def test_secrets_are_hidden_wherever_the_text_is_cut(secrets, pieces):
    redactor = Redactor(secrets)
    hidden = "".join(map(redactor.piece, pieces)) + redactor.piece("", last=True)
    assert hidden == redactor.whole("".join(pieces))
    assert not any(secret in hidden for secret in secrets)


def test_a_secret_of_many_lines_is_hidden_when_it_is_quoted_or_taken_apart():
    key = "-----BEGIN KEY-----\nMIIEvQIBADANBg\n-----END KEY-----"
    assert Redactor([key]).whole(f"{key!r} {key.split()[2]}") == "'***' ***"


def test_a_log_arrives_whole_and_in_order(tmp_path):
    pieces, text = [], "é" * 100_000 + "\nshort\n" * 50_000 + "no end of line"
    stream = LogStream(tmp_path, Redactor([]), 5, pieces.append)
    with open(stream.inlet, "wb", closefd=False) as inlet:
        inlet.write(text.encode() + b"\xff")
    stream.close()
    assert "".join(piece.text for piece in pieces) == f"{text}\ufffd\n"
    assert pieces[-1].offset + len(pieces[-1].text.encode()) == 5 + len(text.encode()) + 4


def test_gpus_are_claimed_all_or_none():
    gpus, first, second = [os.urandom(4).hex() for _ in range(3)], AcceleratorLock(), AcceleratorLock()
    assert (first.take(2, gpus), second.take(2, gpus), second.held) == (True, False, {})
    assert (second.take(1, gpus), list(second.held)) == (True, gpus[2:])
    first.release()
    assert second.take(3, gpus)
    second.release()
