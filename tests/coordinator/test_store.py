import subprocess
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from covey.coordinator.store import access, events, jobs, migrations, tables, tasks
from covey.coordinator.store.database import Conflict, Database
from covey.core.errors import Damaged, UsageError
from covey.protocol.messages import ExchangeRequest, NodeTerms, TaskReport
from covey.protocol.states import JobKind, JobState, Role
from covey.protocol.submission import Submission
from tests.cluster import in_small_mount

SUBMISSION = Submission(
    name="'); DROP TABLE jobs; --", spec={"bundle": {"digest": "0" * 64}, "clients": 2, "seed": 2**100}
)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.services)])
def url(request, tmp_path):
    return (
        f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    )


@pytest.fixture
def run(url):
    database = Database(url)
    yield database.run_now
    database.close()


@pytest.fixture
def leased(run):
    run(jobs.add, "j", SUBMISSION, "me")
    return run(jobs.lease, "j", "lease", ["a", "b"], "")


def request(epoch):
    call = {"task": "t", "moment": (0, 1, 1, 0), "epoch": epoch, "arguments": {"inline": ""}}
    return ExchangeRequest(call=call, cohort=[(0, None), (1, "v1")])


def schema(db):
    """What Alembic's comparison leaves out too: keys, defaults, and Alembic's own table."""
    inspector = sa.inspect(db)
    parts = [getattr(inspector, f"get_{part}") for part in ("columns", "foreign_keys", "indexes", "unique_constraints")]
    return {
        table: [inspector.get_pk_constraint(table), *(sorted(map(repr, part(table))) for part in parts)]
        for table in inspector.get_table_names()
        if table != "checksum"
    }


def test_the_migrations_give_the_schema_that_the_code_uses_and_that_a_new_database_gets(run):
    created = run(schema)
    run(tables.metadata.drop_all)
    run(lambda db: db.exec_driver_sql("DROP TABLE alembic_version"))
    run(migrations.upgrade)
    options = {"include_name": lambda name, kind, _: (kind, name) != ("table", "checksum")}
    assert run(lambda db: compare_metadata(MigrationContext.configure(db, opts=options), tables.metadata)) == []
    assert (run(schema), run(migrations.revision_of)) == (created, migrations.REVISION)


def test_a_coordinator_starts_without_the_libraries_that_it_seldom_needs(tmp_path):
    code = f"""
import sys
from covey.coordinator.server import Database
for _ in range(2):
    Database("sqlite:///{tmp_path}/db").close()
print({{"alembic", "prometheus_client", "sqlalchemy.dialects.postgresql"}} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_empty_database_is_no_new_start_where_one_is_expected(url):
    for _ in range(2):
        with pytest.raises(Damaged, match="empty"):
            Database(url, is_expected=True)
    Database(url).close()
    Database(url, is_expected=True).close()


def test_a_database_opens_again_unless_it_is_from_a_newer_or_an_unreleased_covey(url, run):
    job = run(jobs.add, "j", SUBMISSION, "me")
    again = Database(url)
    assert again.run_now(jobs.find, "j") == job
    again.close()
    run(lambda db: db.exec_driver_sql("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(UsageError, match="needs a newer Covey"):
        Database(url)
    run(lambda db: db.exec_driver_sql("UPDATE alembic_version SET version_num = '2'"))
    with pytest.raises(UsageError, match="before Covey's first release"):
        Database(url)


def test_a_failed_transaction_writes_nothing(run):
    def add_then_fail(db):
        jobs.add(db, "j", SUBMISSION, "me")
        raise Conflict

    with pytest.raises(Conflict):
        run(add_then_fail)
    assert (run(jobs.newest, 10), run(events.listed, None, 0, 10)) == ([], [])


def test_submitting_twice_is_harmless_and_lists_come_in_pages(run):
    first = run(jobs.add, "a", SUBMISSION, "me")
    assert (first.name, first.spec, first.submitted.utcoffset().seconds) == (SUBMISSION.name, SUBMISSION.spec, 0)
    assert run(jobs.add, "a", SUBMISSION, "me") == first
    with pytest.raises(Conflict):
        run(jobs.add, "a", SUBMISSION, "someone else")
    for id in "cb":
        run(jobs.add, id, SUBMISSION, "me")
    assert [[job.id for job in run(jobs.newest, 2, before)] for before in (None, "c")] == [["b", "c"], ["a"]]
    assert run(jobs.counts) == {"queued": 3}


def test_a_list_is_filtered_and_a_search_is_for_plain_text(run, leased):
    for id, name in enumerate(["Loss 5%", "loss 55", "a_b", "axb"]):
        run(jobs.add, str(id), SUBMISSION.model_copy(update={"name": name}), "me")

    def found(**filters):
        return [job.id for job in run(jobs.newest, 10, **filters)]

    assert [found(search=text) for text in ("LOSS", "5%", "_", "3")] == [["1", "0"], ["0"], ["2"], ["3"]]
    assert found(states=[leased.state, JobState.FAILED], kind=JobKind.FEDERATED) == ["j"]
    assert found(kind=JobKind.CUSTOM) == []


def test_a_new_lease_fences_the_old_and_keeps_the_nodes(run, leased):
    second = run(jobs.lease, "j", "newer", ["x"], "it crashed")
    assert (second.nodes, second.attempts, second.started) == (["a", "b"], 2, leased.started)
    with pytest.raises(Conflict, match="no longer yours"):
        run(tasks.open_exchange, "j", "lease", "e", request("0-0"))
    run(tasks.open_exchange, "j", "newer", "e", request("0-0"))
    assert [job.state for job, _ in run(jobs.unfinished)] == [JobState.RUNNING]


def test_a_job_ends_once(run, leased):
    run(tasks.open_exchange, "j", "lease", "e", request("0-0"))
    cancelled = run(jobs.end, "j", JobState.CANCELLED, "nul\0", "you")
    assert run(jobs.end, "j", JobState.SUCCEEDED, None) == cancelled
    assert run(jobs.lease, "j", "late", [], "") is None
    assert not run(tasks.answer, "e", 0, TaskReport())
    told = [(event.type, event.actor) for event in run(events.listed, "j", 0, 10)]
    assert told == [("submitted", "me"), ("starting", None), ("running", None), ("cancelled", "you")]


def test_a_report_is_kept_once_until_its_round_commits(run, leased):
    run(tasks.open_exchange, "j", "lease", "e", request("0-0"))
    assert [run(tasks.answer, "e", 0, TaskReport(failure=text)) for text in ("first\0", "again")] == [True, False]
    run(tasks.close_exchange, "j", "lease", "e")
    assert not run(tasks.answer, "e", 1, TaskReport())
    run(tasks.open_exchange, "j", "lease", "e", request("0-0"))
    (stored,) = run(tasks.of_job, "j")
    assert (stored.unanswered, stored.reports) == ({1: "v1"}, {0: TaskReport(failure="first\0")})

    run(tasks.open_exchange, "j", "lease", "next", request("1-1"))
    assert [exchange.id for exchange in run(tasks.of_job, "j")] == ["next"]
    assert run(lambda db: len(db.execute(tables.tasks.select()).all())) == 2


def test_an_exchange_that_nobody_answered_can_be_opened_again(run, leased):
    for _ in range(2):
        run(tasks.open_exchange, "j", "lease", "e", request("0-0"))
        run(tasks.close_exchange, "j", "lease", "e")
    assert run(tasks.of_job, "j") == []


def test_a_nodes_name_is_its_own_until_it_is_revoked(run):
    for _ in range(2):
        run(access.enrol, "north", "hash", "joiner")
    run(access.set_terms, "north", NodeTerms(accept=[JobKind.CUSTOM]))
    (node,) = run(access.all_nodes)
    assert (node.accept, run(access.find_token, "hash").role) == ([JobKind.CUSTOM], Role.AGENT)
    with pytest.raises(Conflict, match=f"covey token revoke {node.token}"):
        run(access.enrol, "north", "other", "joiner")
    assert run(access.revoke_token, node.token, "admin").revoked
    assert run(access.all_nodes) == []
    with pytest.raises(Conflict, match="used before"):
        run(access.enrol, "north", "hash", "joiner")
    run(access.enrol, "north", "other", "joiner")
    assert [event.actor for event in run(events.listed, None, 0, 10) if event.type == "node_joined"] == ["joiner"] * 2


@pytest.mark.services
def test_a_database_that_cannot_be_opened_for_a_full_disk_says_so(tmp_path):
    code = f"""if True:
        import contextlib, pathlib
        from covey.coordinator.store.database import Database
        Database("sqlite:///{tmp_path}/db").close()
        with contextlib.suppress(OSError):
            pathlib.Path("{tmp_path}/filler").write_bytes(bytes(5 << 20))
        Database("sqlite:///{tmp_path}/db")
    """
    done = subprocess.run([*in_small_mount(tmp_path, 4), sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].endswith("the disk is full")


def test_an_elastic_job_is_found_by_its_url_and_is_queued_again_behind_the_others(run):
    def elastic(**fields):
        return Submission(name="train", spec={"kind": "elastic", "entry": "a", **fields})

    def found(out):
        job = run(jobs.resumable, out)
        return job and job.id

    run(jobs.add, "first", elastic(), "me")
    run(jobs.add, "second", elastic(out="s3://bucket/a/"), "you")
    assert [found(f"s3://bucket/{name}") for name in "ab"] == ["second", None]
    run(jobs.end, "first", JobState.FAILED, "a slip")
    job, _ = run(jobs.reopen, "first", "request", elastic(max_nodes=3), "me")
    assert (job.state, job.reason, job.ended, job.spec.max_nodes) == (JobState.QUEUED, None, None, 3)
    run(jobs.add, "third", elastic(), "me")
    assert [job.id for job, _ in run(jobs.unfinished)] == ["second", "first", "third"]
