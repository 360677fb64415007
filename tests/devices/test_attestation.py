import base64
import hashlib
import time
from contextlib import ExitStack

import pytest

from covey.node.attestation.tpm import Tpm, TpmError
from covey.protocol.client.link import Link, Rejected
from covey.protocol.devices.messages import SeatRequest, signed_for_record
from tests.devices import tpm, traces
from tests.devices.manual_device import ManualDevice

ASSIGNMENTS, APPLICATION = "/v1/device/assignments", SeatRequest(opening="none")
ZEROS = "0" * 64


def refusal(link, path, message, sign=None):
    with pytest.raises(Rejected) as caught:
        link.call("POST", path, message, sign=sign)
    return caught.value


def challenge(hand):
    refused = refusal(hand.link, ASSIGNMENTS, APPLICATION)
    assert refused.status == 401
    return refused.challenge["nonce"]


def record(hand, nonce, **more):
    return {"nonce": nonce, "signature": hand.key.sign(signed_for_record(nonce)), **more}


def forbidden(hand, record):
    refused = refusal(hand.link, "/v1/device/attestations", record)
    assert refused.status == 403
    return str(refused)


def test_a_challenge_is_good_once_and_for_the_enrolled_key_alone(lasting_cluster):
    one, other = ManualDevice(lasting_cluster, "one"), ManualDevice(lasting_cluster, "other")
    nonce = challenge(one)
    assert "not signed by the key" in forbidden(one, record(other, nonce))
    assert "no open challenge" in forbidden(one, record(one, nonce))
    assert "no open challenge" in forbidden(other, record(other, challenge(one)))
    good = record(one, challenge(one))
    assert one.link.call("POST", "/v1/device/attestations", good)["token"]
    assert "no open challenge" in forbidden(one, good)


def test_a_token_is_bound_to_its_key_and_its_request_and_expires(cluster):
    owner, thief = (
        ManualDevice(cluster.start_server("--attestation-lifetime=3s") if name == "o" else cluster, name)
        for name in "ot"
    )
    owner.apply({"opening": "none"})
    granted, sign = time.monotonic(), owner.prover._sign
    assert owner.link.call("POST", ASSIGNMENTS, APPLICATION, sign=sign)["reason"] == "the round is over"
    thief.prover._token = owner.prover._token
    for link in (thief.link, Link(cluster.url, owner.link.token)):  # with its own credential, and with the owner's
        assert refusal(link, ASSIGNMENTS, APPLICATION, thief.prover._sign).status == 401
    overheard = sign(ASSIGNMENTS, APPLICATION.model_dump_json().encode())
    assert refusal(owner.link, ASSIGNMENTS, SeatRequest(opening="other"), lambda *_: overheard).status == 401
    time.sleep(granted + 3.1 - time.monotonic())
    assert refusal(owner.link, ASSIGNMENTS, APPLICATION, sign).challenge


@pytest.fixture
def chips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")  # short, for the sockets' sake
    trusted, unknown = tpm.maker(folder / "trusted"), tpm.maker(folder / "unknown")
    with ExitStack() as stack:
        makers = {"good": trusted, "second": trusted, "foreign": unknown}
        yield trusted, {name: stack.enter_context(tpm.started(folder / name, by)) for name, by in makers.items()}


@pytest.mark.services
def test_a_good_tpm_gets_in_and_a_wrong_pcr_an_unknown_root_and_a_second_name_do_not(cluster, fleet, chips):
    root, chips = chips
    cluster.start_server(
        "--require-attestation=tpm", f"--tpm-root={root}", f"--tpm-pcr=7={ZEROS}", f"--tpm-pcr=9={ZEROS}"
    )
    job = fleet.reached(
        fleet.enrol("good", "tampered", "foreign", "bare", "twin").submit(1, rounds=2, options={"clients": 1})
    )
    tpm.run(chips["second"], "tpm2_pcrextend", f"7:sha256={'1' * 64}")

    def refused(name, chip):
        events = fleet.once(name, env=chip)["events"]
        assert (events[-1]["phase"], events[-1]["outcome"]) == ("task_check_in", "turned_away")
        return events[-1]["detail"]

    assert "its PCR 7 is" in refused("tampered", chips["second"])
    assert "not among the trusted roots" in refused("foreign", chips["foreign"])
    assert "not among the trusted roots" in cluster("events", job, "--device", "foreign").stdout
    absent = {"TPM2TOOLS_TCTI": f"swtpm:path={root}/none"}
    assert fleet.once("bare", env=absent)["events"][-1]["detail"] == "its TPM does not work"
    assert traces.spelled(fleet.once("good", env=chips["good"]))[-1] == "round:completed"
    fleet.reached(job, 2)
    assert "belongs to another device" in refused("twin", chips["good"])
    fleet.once("good", env=chips["good"])
    assert [line["clients"] for line in fleet.lines(job)] == [["good"]] * 2


@pytest.mark.services
def test_forged_evidence_and_a_stolen_token_do_not_get_in(cluster, chips, monkeypatch):
    root, chips = chips
    cluster.start_server("--require-attestation=tpm", f"--tpm-root={root}/issuercert.pem", f"--tpm-pcr=7={ZEROS}")
    hand, thief = ManualDevice(cluster, "hand"), ManualDevice(cluster, "thief")

    def evidence(chip, nonce, pcrs=(7,)):
        monkeypatch.setenv("TPM2TOOLS_TCTI", chips[chip]["TPM2TOOLS_TCTI"])
        return session.evidence(hashlib.sha256(bytes.fromhex(nonce + hand.key.public)).digest(), pcrs)

    def forged(chip, change=lambda told: {}, **options):
        nonce = challenge(hand)
        told = evidence(chip, nonce, **options)
        return record(hand, nonce, tpm=told | change(told))

    def unrestricted(told):
        key = bytearray(base64.b64decode(told["key"]))
        key[7] &= ~1
        return {"key": base64.b64encode(key).decode()}

    with Tpm() as session:
        earlier = evidence("good", challenge(hand))
        assert "not over this challenge" in forbidden(hand, record(hand, challenge(hand), tpm=earlier))
        assert "only devices with a TPM" in forbidden(hand, record(hand, challenge(hand)))
        assert "not a restricted" in forbidden(hand, forged("good", unrestricted))
        assert "not signed by its attestation key" in forbidden(hand, forged("good", lambda _: {"key": earlier["key"]}))
        assert "malformed" in forbidden(hand, forged("good", lambda told: {"key": told["key"][:24]}))
        tpm.run(chips["second"], "tpm2_pcrextend", f"7:sha256={'1' * 64}")
        assert "not those that its TPM has quoted" in forbidden(hand, forged("second", lambda _: {"pcrs": {7: ZEROS}}))
        assert "not of the PCRs" in forbidden(hand, forged("second", lambda _: {"pcrs": {7: ZEROS}}, pcrs=[8]))

        # Another TPM's certificate passes every check but the last: the token is sealed to that TPM.
        borrowed = forged("foreign", lambda _: {"certificate": earlier["certificate"]})
        grant = hand.link.call("POST", "/v1/device/attestations", borrowed)
        with pytest.raises(TpmError):
            session.activate(base64.b64decode(grant["credential"]))
        hand.prover._token = grant["token"] + ZEROS
        assert refusal(hand.link, ASSIGNMENTS, APPLICATION, hand.prover._sign).status == 401

    monkeypatch.setenv("TPM2TOOLS_TCTI", chips["good"]["TPM2TOOLS_TCTI"])
    assert hand.apply({"opening": "none"})["reason"] == "the round is over"
    thief.prover._token = hand.prover._token
    for link in (thief.link, hand.link):
        assert refusal(link, ASSIGNMENTS, APPLICATION, thief.prover._sign).status == 401


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("server --require-attestation=tpm", "needs --tpm-root"),
        ("server --require-attestation=tpm --tpm-root=.", "holds no certificate"),
        ("server --require-attestation=tpm --tpm-pcr=7=abc", "takes N=HEX"),
        ("server --tpm-pcr=7=abc", "go with --require-attestation tpm"),
        ("node --once", "go with --device"),
        ("node --device --accept=custom", "federated tasks alone"),
        ("node --device --hours=late", "such as 22:00-06:00"),
    ],
)
def test_flags_that_make_no_sense_are_refused(covey, flags, complaint):
    assert complaint in covey(*flags.split(), "--dir", "d", status=2).stderr
