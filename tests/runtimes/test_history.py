import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import CoveyError
from covey.protocol.runtimes import Build, CheckResult, Promotion, Rollback, Runtime
from covey.protocol.specs import Bundle
from covey.protocol.states import Check, PromotionStage
from covey.runtimes.checking.contracts import nccl_transport
from covey.runtimes.checking.subject import CheckFailed
from covey.runtimes.execution import uv
from covey.runtimes.execution.containers import registry
from covey.runtimes.history import RuntimeHistory
from covey.runtimes.ledger import FolderLedger

NOW = datetime(2027, 1, 1, tzinfo=UTC)
DIGESTS = [f"sha256:{letter * 64}" for letter in "ab"]


def build(digest):
    runtime = Runtime(name="tiny", digest=digest, python="3.12", lock=[])
    return Build(runtime=runtime, recipe="0" * 64, labels={}, checks=[Check.UNIT], tags=[])


def result(digest, verdict, until=None):
    return CheckResult(digest=digest, check=Check.UNIT, key="0" * 64, verdict=verdict, detail="", until=until)


digests, stages = st.sampled_from(DIGESTS), st.sampled_from([PromotionStage.GAMMA, PromotionStage.PRODUCTION])
entries = st.one_of(
    st.builds(result, digests, st.sampled_from(["passed", "passed", "failed", "skipped"])),
    st.builds(lambda digest, stage: Promotion(digest=digest, stage=stage), digests, stages),
    st.builds(lambda digest, stage: Rollback(digest=digest, stage=stage), digests, stages),
)


@given(st.lists(entries, min_size=20, max_size=60))
def test_a_build_is_promoted_exactly_when_it_has_passed_and_keeps_the_order_of_stages(tried):
    history, last_said, stacks = (
        RuntimeHistory("tiny", [*map(build, DIGESTS)]),
        {},
        {PromotionStage.GAMMA: [], PromotionStage.PRODUCTION: []},
    )
    for entry in tried:
        is_taken = not history.objection(entry, NOW)
        history.entries.extend([entry] * is_taken)
        if isinstance(entry, CheckResult):
            last_said |= {entry.digest: entry.verdict} if entry.verdict != "skipped" else {}
            continue
        stack = stacks[entry.stage]
        if isinstance(entry, Promotion):
            is_next = entry.stage is PromotionStage.GAMMA or entry.digest in stacks[PromotionStage.GAMMA]
            assert is_taken == (last_said.get(entry.digest) == "passed" and is_next)
            stack[:] = [*(one for one in stack if one != entry.digest), entry.digest] if is_taken else stack
        else:
            assert is_taken == (len(stack) > 1 and stack[-1] == entry.digest)
            stack[:] = stack[: len(stack) - is_taken]
        assert [current.digest for current in [history.current(entry.stage)] if current] == stack[-1:]


def test_a_pass_that_has_lapsed_counts_as_not_run():
    history = RuntimeHistory("tiny", [build(DIGESTS[0]), result(DIGESTS[0], "passed", NOW + timedelta(1))])
    promotion = Promotion(digest=DIGESTS[0], stage=PromotionStage.GAMMA)
    assert history.objection(promotion, NOW) is None
    assert "not lately" in history.objection(promotion, NOW + timedelta(2))


def test_a_fully_versioned_tag_goes_to_no_other_build():
    def promotion(digest, tag, revision):
        return Promotion(digest=digest, stage=PromotionStage.GAMMA, tags=[tag], revision=revision)

    first, second = DIGESTS
    passes = [result(digest, "passed") for digest in DIGESTS]
    history = RuntimeHistory("tiny", [*map(build, DIGESTS), *passes, promotion(first, "2.{revision}", 1)])
    for tag in ("2.{revision}", "2.1"):  # from a promotion at the same time, and from a template that moves
        assert "never moves" in history.objection(promotion(second, tag, 1), NOW)
    assert not history.objection(promotion(second, "2.{revision}", 2), NOW)
    assert not history.objection(promotion(first, "2.{revision}", 1), NOW)


def test_dropping_a_check_does_not_undo_its_failure():
    lenient = build(DIGESTS[0]).model_copy(update={"checks": []})
    history = RuntimeHistory("tiny", [build(DIGESTS[0]), result(DIGESTS[0], "failed"), lenient])
    assert "unit failed" in history.objection(Promotion(digest=DIGESTS[0], stage=PromotionStage.GAMMA), NOW)


def test_a_bundles_signature_covers_its_runtime():
    bundles = [Bundle(digest="0" * 64, runtime=one) for one in (None, *(build(digest).runtime for digest in DIGESTS))]
    assert len({bundle.signed() for bundle in bundles}) == 3


def test_a_stored_ledger_of_format_1_opens_and_a_later_one_is_left_alone(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/runtimes-1", tmp_path, dirs_exist_ok=True)
    history = FolderLedger(tmp_path).history("tiny")
    assert {entry.type for entry in history.entries} == {"build", "result", "promotion", "rollback"}
    assert history.current(PromotionStage.PRODUCTION) != history.current(PromotionStage.GAMMA)
    (tmp_path / "tiny.json").write_text('{"format": 2, "entries": []}')
    with pytest.raises(CoveyError, match="needs a newer Covey"):
        FolderLedger(tmp_path).add("tiny", build(DIGESTS[0]))


@pytest.mark.parametrize("line", ["torch==2.13.0+cpu", "Torch[opt-einsum] == 2.13.0+cpu"])
def test_a_variant_of_torch_comes_from_its_own_index(line, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(uv, "_variables", dict)
    monkeypatch.setattr(uv, "run", lambda arguments, *_: asked.extend(arguments))
    uv.run_on([line], ["pip", "compile"], "resolve", tmp_path, None)
    assert "--torch-backend=cpu" in asked


def test_nccls_transport_is_read_from_its_log():
    said = "host:1:1 [0] NCCL INFO Using network {}\n"
    efa = "host:1:1 [0] NCCL INFO NET/OFI Selected Provider is efa (found 4 nics)\n" + said.format("AWS Libfabric")
    found = [nccl_transport(log) for log in (efa, said.format("IB"), said.format("Socket"))]
    assert found == ["NCCL over EFA", "NCCL over InfiniBand", "NCCL over TCP"]
    with pytest.raises(CheckFailed):
        nccl_transport("")


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("pull access denied for x, repository does not exist or may require 'docker login'", registry.AccessDenied),
        ("manifest for example.org:5000/x:1 not found", registry.NotFound),
        ("received unexpected HTTP status: 503 Service Unavailable", registry.RegistryDown),
        ("x509: certificate signed by unknown authority", registry.RegistryError),
    ],
)
def test_a_registrys_troubles_are_told_apart(said, kind):
    assert type(registry.error_from(said, "could not pull")) is kind
