"""What people type on a command line."""

import enum
from pathlib import Path
from typing import Literal

import pytest

from covey.core import examples
from covey.core.text import pairs, units
from covey.federated import settings
from covey.flower.project import FlowerProject
from covey.jobs.options import scheduling_of
from covey.node.device.conditions import Hours
from covey.protocol import tokens
from covey.protocol.bundles import signing
from covey.protocol.client.link import Link, normal_url
from covey.runtimes import ledger
from covey.runtimes.execution import requirements
from tests.fuzz.guard import as_text, fuzz


def server(
    run,
    count: int = 1,
    rate: float | None = None,
    on: bool = True,
    path: Path = Path(),
    sizes: tuple[int, float] = (1, 2),
    lists: list[list[int] | bool] = (),
    table: dict[str, int] | None = None,
    way: Literal["a", 2] | enum.Enum("Way", "b c") = "a",
    **rest,
): ...


def token(text):
    Link("http://127.0.0.1:1", text)  # it dials only for a request
    return tokens.hashed(text), tokens.fingerprint_in(text)


KEY = "ssh-ed25519 " + "AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43
FLOWER = FlowerProject(Path(), "a:b", "a:c", {"lr": 0.1, "a.name": "x"}, None, None)
SETTINGS = ["count=1e3", "rate=0.5", "on=yes", "path=~/a", "sizes=(1, 2)", "lists=[[1], true]", 'table={"a": 1}']
# Each has its parser, what that takes, and what has once broken it.
WORDS = {
    "duration": (units.seconds, ["1h 30m", "01:30:00", "1.5"], []),
    "size": (units.size, ["4 GiB", ".5k"], []),
    "setting": (
        lambda text: settings.resolve(server, pairs.split_pairs([text], "--set")),
        [*SETTINGS, "way=b", "other=[1]"],
        ["path=~nobody-at-all"],
    ),
    "hours": (Hours.read, ["22:00-06:00", "9am to 5.30pm"], []),
    "start time": (lambda text: scheduling_of({"start_time": text}), ["2027-01-31 22:00 UTC", "+2h"], []),
    "selector": (
        lambda text: examples.Selector.of("a", text, None, None),
        ["2027-01-31", "7d", "1800000000.5"],
        ["1800000000\x1c"],
    ),
    "address": (normal_url, ["https://example.org:8443/a", "[::1]:80", "localhost"], []),
    "token": (token, [tokens.new("a")], []),
    "signer": (lambda text: signing.verify("0", text, "AAAA"), [KEY], []),
    "runtime": (ledger.split, ["jax:gamma", "jax@sha256:00"], []),
    "requirement": (
        lambda text: requirements.missing(requirements.checked([text], "here")),
        ["covey[tables]", "numpy[a]>=2,<9; (python_version > '3' and os_name == 'posix')", "a @ file:///a.whl"],
        ["a; os_name == '\udc80'", "a; os_name ~= 'a'", "a; " + "(" * 3000, "numpy>" + "9" * 5000],
    ),
    "run config": (lambda text: FLOWER.overrides([text.removesuffix(".toml")], {}), ['lr=0.1 a.name="b c"'], []),
}


@pytest.mark.parametrize("name", WORDS)
def test_a_word_is_read_or_refused(name):
    parse, valid, pinned = WORDS[name]
    fuzz(parse, valid, as_text, pinned=pinned)
