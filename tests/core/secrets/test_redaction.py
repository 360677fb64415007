import json
import os
import pty
import shlex
import subprocess
import sys
import textwrap
from contextlib import suppress
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.console.terminal import clipped
from covey.core.secrets import arguments, masking
from covey.core.secrets.redaction import Redactor, is_secret_name
from covey.core.secrets.secret_finder import SecretFinder, masked_settings, secrets_in
from covey.protocol.job_files.parameter_record import ParameterRecord

SECRET = "Zq7-made/up+Xw9"


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "apiKey", "db.password", "--wandb-key", "AWS_ACCESS_KEY_ID", "PGPASSWORD", "DB_PASS", "token2"]
)
def test_a_name_with_a_secret_s_word_is_secret(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    ["max_tokens", "tokenizer", "pad_token", "password_file", "keyword", "label_key", "DEBUG", "author", ""],
)
def test_a_part_of_a_word_or_a_word_about_a_secret_is_not(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    "text",
    [
        "ftp://reader:<hunter2>@host:21/a",
        "postgresql://me:<p@ss:w0rd>@[::1]:5432/db?sslmode=require",
        "s3://me:<abc/def+ghi>@bucket/a",
        "redis://:<hunter2>@host",
        "tool @ git+https://<ghp_abcdef>@example.org/team/tool@v1",
        "git+https://oauth2:<hunter2>@example.org/tool.git@v1#egg=tool",
        "https://<ghp_abcdef>:@example.org/a",
        "https://b.example.org/a?X-Amz-Credential=<AK%2F1>&X-Amz-Expires=60&X-Amz-Signature=<0a1b2c>",
        "https://example.org/b/a?GoogleAccessId=me&Signature=<0a1b%3D>",
        "https://a.example.org/c?sv=2022&sp=r&sig=<0a1b%3D>",
        "https://example.org/a?token=<hunter2>&page=2",
        "https://example.org/a?next=https://example.org/b?token=<hunter2>",
        "zip://*.csv::ftp://me:<hunter2>@host/a.zip",
        "host=db password=<hunter2> user=me",
        "SERVER=db;UID=me;PWD=<hunter2>",
        "Server=db;Pwd={<hun;ter2>};UID=me",
        "AccountName=me;AccountKey=<0a1b==>;Suffix=net",
        "Authorization: Bearer <hunter2>",
        "python train.py --hf-token <hunter2> --epochs 3",
        "Config(rate=0.1, api_key='<two words>')",
        "model at <hf_q7Lm2Xv9Rt4Kp8Wn3Zs6Yb1Hd5Jf0Gc2Ae>, or at hf_hub",
        "key=accuracy,wandb_key=<0a1b2c>,encryption_key=<swordfish>",
        "git+ssh://git@example.org/team/tool@v1",
        "abfs://a-container-with-a-long-name@account.example.org/a",
        "docker://trainer:1.0@sha256:0a1b",
        "http://host:8080/people/@me?mail=a@example.org",
        "max_tokens=4096,use_auth=true",
        "HOME=/home/me PWD=/home/me/study",
    ],
)
def test_just_the_secrets_in_a_text_are_found(text):
    """They are those in angle brackets."""
    parts, finder = text.replace(">", "<").split("<"), SecretFinder()
    shown = finder.text("".join(parts))
    assert (shown, finder.found) == ("***".join(parts[::2]), set(parts[1::2]))
    assert SecretFinder().text(shown) == shown


def test_arguments_and_nested_settings_are_masked():
    words = "--api-key abcd --hf_token=efgh db.password=ijkl --use-auth --lr 3 --no-auth rows.csv --max-tokens 4096"
    assert " ".join(SecretFinder().arguments(words.split())) == (
        "--api-key *** --hf_token=*** db.password=*** --use-auth --lr 3 --no-auth rows.csv --max-tokens 4096"
    )
    settings = {
        "db": '{"password": "abcd", "port": 5432}',
        "credentials": [{"pin": 123456}],
        "note": "is abcd",
        "key": 3,
    }
    assert masked_settings(settings) == {
        "db": '{"password": "***", "port": 5432}',
        "credentials": [{"pin": "***"}],
        "note": "is ***",
        "key": 3,
    }


def test_a_word_or_a_number_that_is_called_a_key_is_shown_and_compared():
    settings = {"key": "accuracy", "metric": "val_accuracy", "rng_key": 2024, "salt": "v2", "think_token": "<think>"}
    assert (masked_settings(settings), secrets_in(settings)) == (settings, set())
    assert arguments.recorded(["--key", "age"]) != arguments.recorded(["--key", "income"])
    by_age, by_income = (ParameterRecord({"env": {"KEY": key}}, {}, None).parameters for key in ("age", "income"))
    assert by_age != by_income
    assert secrets_in({"api_key": "accuracy", "key": "mysecret", "token": "word"}) == {"accuracy", "mysecret", "word"}


def test_nothing_is_recorded_of_a_secret_argument():
    def recorded(secret):
        return arguments.recorded(
            [secret, "--token", f"x{secret[::-1]}", f"--from=ftp://me:{secret[1:]}@host"], [secret]
        )

    assert recorded("123456") == recorded("hunter2")
    assert arguments.recorded(["ftp://me:pw@host"]) != arguments.recorded(["ftp://me:pw@other"])


@given(
    st.lists(st.sampled_from([*"ab1:/@?&=;'\" {}[]\n\ud800", "://", "token", "--", "sig"]), max_size=25).map("".join)
)
def test_any_text_is_taken_and_changed_only_for_a_secret(text):
    finder = SecretFinder()
    assert finder.arguments([text]) == [text] or finder.found
    Redactor(finder.found).whole(text)


@pytest.mark.parametrize("spell", [repr, json.dumps, quote, quote_plus, shlex.quote, lambda text: repr(text.encode())])
def test_a_secret_is_masked_however_it_is_spelt(spell):
    secret = "it's a/b\\é"
    assert Redactor([secret]).whole(spell(secret)).strip("b'\"") == "***"


def test_a_value_that_would_garble_a_log_is_not_masked():
    assert Redactor(["1", "ab", "true", "0.01", " "]).whole("1 ab true 0.01") == "1 ab true 0.01"


@given(st.integers(0, 60), st.integers(0, 60), st.booleans())
def test_no_cut_leaves_a_part_of_a_secret(before, after, is_known):
    """A client cuts its reasons without knowing the secrets, which are masked only later."""
    masking.set_secrets([SECRET] * is_known)
    try:
        cut = Redactor([SECRET]).whole(clipped("." * before + SECRET + "." * after, 50))
    finally:
        masking.set_secrets([])
    assert set(cut) <= set("*. []")
    assert len(cut) <= 50


def test_output_is_masked_on_a_terminal_that_stays_one_and_up_to_a_crash():
    script = f"""
        import os, subprocess, time
        from covey.core.console.masked_output import masked_output
        with masked_output([{SECRET!r}]):
            os.write(1, b"\\r50% " + str(os.isatty(2)).encode() + b" \\xff {SECRET[:5]}")
            time.sleep(0.05)
            os.write(2, b"{SECRET[5:]}\\n")
            subprocess.run(["echo", "child", {SECRET!r}])
            os.write(1, b"x" * 50_000 + b"Zq")
            os.kill(os.getpid(), 9)
    """
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], stdout=theirs, stderr=theirs):
        os.close(theirs)
        seen = b""
        with suppress(OSError):
            while True:
                seen += os.read(ours, 1 << 16)
    os.close(ours)
    assert seen == b"\r50% True \xff ***\r\nchild ***\r\n" + b"x" * 50_000 + b"Zq"
