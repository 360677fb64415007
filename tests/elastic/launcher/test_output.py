"""The workers' output and stacks: torchrun's flags for logs, `covey logs --rank` and `covey stacks`."""

import itertools
import json
import re
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import UsageError
from covey.protocol import rank_output
from tests.cluster import SHORT_TIMEOUTS
from tests.elastic.launcher.test_nodes import join, launch
from tests.processes import wait_until

TALK = """
    import os, sys, time
    rank, attempt, key = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ.get("API_KEY", "")
    print(f"out {rank} {attempt} {key[:5]}", end="")
    time.sleep(0.02)
    print(key[5:])
    os.write(2, f"err {rank} {attempt}\\n".encode())
    open(f"done-{rank}-{attempt}", "w").close()
    if (rank, attempt) == ("1", "0"):
        while not all(os.path.exists(f"done-{other}-0") for other in range(3)):
            time.sleep(0.01)
        raise ValueError(key)
"""


def test_streams_go_to_files_and_the_console_as_under_torchrun_without_their_secrets(covey):
    covey.write("talk.py", TALK)
    flags = "--nproc-per-node=3 --max-restarts=1 --rdzv-id=x --log_dir=logs -r 1:3 -t 0:1,2:2 --local-ranks-filter=0,1"
    done = covey("launch", *flags.split(), "--env=API_KEY=hunter2-hunter2", "talk.py")
    assert done.stdout == "[default0]:out 0 0 ***\n[default0]:out 0 1 ***\n"
    assert re.findall("^.*err .*", done.stderr, re.MULTILINE) == ["err 0 0", "err 0 1"]
    (run,) = (covey.folder / "logs").glob("x_*")
    files = {str(path.relative_to(run)): path.read_text() for path in run.rglob("*.log")}
    traceback = files.pop("attempt_0/1/stderr.log")
    assert traceback.startswith("err 1 0\n")
    assert traceback.endswith("ValueError: ***\n")
    assert files == {
        **{f"attempt_{at}/{rank}/stdout.log": f"out {rank} {at} ***\n" for at in (0, 1) for rank in (0, 1)},
        **{f"attempt_{at}/{rank}/stderr.log": f"err {rank} {at}\n" for at, rank in ((0, 2), (1, 1), (1, 2))},
    }


def test_a_flood_of_any_bytes_arrives_whole_with_the_prefix_that_a_variable_asks_for(covey):
    covey.write("flood.py", "import sys; sys.stdout.buffer.write(b'\\xc3\\xa9.\\n' * 300_000 + b'\\xff end')")
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${rank}>", "TMPDIR": str(covey.folder)}
    with (covey.folder / "console").open("w") as console:
        done = covey("launch", "--tee=3", "flood.py", env=env, stdout=console)
    (file,) = covey.folder.glob("torchelastic_*/*/attempt_0/0/stdout.log")
    assert f"logs are in {file.parents[2]}" in done.stderr
    assert file.read_bytes() == b"\xc3\xa9.\n" * 300_000 + b"\xff end"
    assert (covey.folder / "console").read_bytes() == b"<0>\xc3\xa9.\n" * 300_000 + b"<0>\xff end"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--tee=4", "--tee takes 1 for stdout"),
        ("--local-ranks-filter=a", "takes local ranks"),
        ("-r 3 --log-dir=talk.py", "--log-dir: cannot make a folder at talk.py"),
    ],
)
def test_wrong_values_are_refused(covey, flags, error):
    covey.write("talk.py", TALK)
    assert error in covey("launch", *flags.split(), "talk.py", status=2).stderr
    assert not list(covey.folder.glob("done-*"))


@given(st.text("0123:, -\n٣", max_size=8), st.integers(0, 2))
def test_any_value_is_read_or_refused(text, at):
    values = ["0", "0", ""]
    values[at] = text
    try:
        rank_output.route(rank_output.STDOUT, 0, *values)
    except UsageError:
        assert text not in ("0", "1", "2", "3")


@given(st.lists(st.tuples(st.none() | st.integers(0, 2), st.text("a1h\n\r\x1e\x1fé"), st.booleans(), st.booleans())))
def test_records_give_back_each_ranks_text_whatever_it_holds(writes):
    log, shown, own = "", "", {}
    for rank, short, is_shown, is_long in writes:
        text = "own line\n" if rank is None else short + "x" * 8191 * is_long + short
        log += text if rank is None else rank_output.as_records(text, rank, is_shown=is_shown)
        shown += text * (is_shown or rank is None)
        if text and rank is not None:
            own[rank] = own.get(rank, "") + text
    assert rank_output.without_records(log) == shown
    assert rank_output.by_rank(log) == own


@pytest.mark.services
def test_the_routes_are_torchs_own(tmp_path):
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

    values = ["0", "1", "2", "3", "0:1,1:2", "1:3"]
    for redirects, tee, ranks in itertools.product(values, values, ["", "0", "1,5"]):
        specs = DefaultLogsSpecs(str(tmp_path), Std.from_str(redirects), Std.from_str(tee), rank_output.ranks_of(ranks))
        places = specs.reify({0: {}, 1: {}})
        streams = {1: (places.stdouts, places.tee_stdouts), 2: (places.stderrs, places.tee_stderrs)}
        for (stream, (targets, teed)), rank in itertools.product(streams.items(), (0, 1)):
            theirs = (targets[rank].endswith(".log"), not targets[rank] or rank in teed)
            assert rank_output.route(stream, rank, redirects, tee, ranks) == theirs


WAIT = """
    import os, sys, threading, time
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("rank", rank, "attempt", attempt, "pid", os.getpid(), os.environ["API_KEY"])
    print("and", rank, file=sys.stderr)

    def wait():
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.02)

    def wait_as_rank_1():
        wait()

    # Reading the stack of another thread, which may be running, can crash Python.
    threading.Thread(target=wait, daemon=True).start()
    if (rank, attempt) == ("3", "0"):
        os.execvp("sleep", ["sleep", "600"])
    wait_as_rank_1() if rank == "1" else wait()
"""


@pytest.mark.services
def test_a_ranks_log_spans_its_nodes_and_stacks_disturb_no_worker(covey, cluster):
    def stacks():
        return {one["rank"]: one["stack"] for one in json.loads(cluster("stacks", job, "--json").stdout)}

    def log_of(rank):
        return cluster.api("GET", f"/v1/jobs/{job}/log?rank={rank}")["text"]

    covey.write("wait.py", WAIT)
    join(cluster.start_server(timeouts=SHORT_TIMEOUTS), "a", "b")
    flags = ("--nnodes=1:2", "--nproc-per-node=2", "--local-ranks-filter=0", "--env=API_KEY=hunter2-hunter2")
    job = launch(cluster, *flags, "--hang-timeout=0", "wait.py", covey.folder / "end")
    follower = covey.start("logs", job, "--rank=1", "--follow", env=cluster.env)
    wait_until(lambda: all(f"and {rank}" in log_of(rank) for rank in range(4)), 60)
    frozen = psutil.Process(int(re.findall(r"pid (\d+)", log_of(2))[-1]))
    frozen.send_signal(signal.SIGSTOP)
    wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
    first = stacks()
    assert [text.count("wait_as_rank_1") for text in first.values()] == [0, 1, 0, 0]
    assert ("in wait" in first[0], "frozen" in first[2], "another program" in first[3]) == (True, True, True)
    assert frozen.status() == psutil.STATUS_STOPPED
    frozen.send_signal(signal.SIGCONT)
    shown = cluster("stacks", job).stdout
    assert (shown.count("in wait\n"), shown.count("wait_as_rank_1"), "/covey/" in shown) == (3, 1, False)

    viewer = {"COVEY_TOKEN": cluster("token", "create", "--role=viewer").stdout.strip()}
    assert "submitter" in covey("stacks", job, env=cluster.env | viewer, status=2).stderr
    assert "and 3" in covey("logs", job, "--rank=3", env=cluster.env | viewer).stdout
    assert "at most 4 ranks" in cluster("logs", job, "--rank=4", status=2).stderr

    cluster.kill(cluster.nodes[re.search(r"rank 1 on (\w)", shown)[1]])
    wait_until(lambda: log_of(1).count("and 1") == 2, 60)
    covey.write("end", "")
    cluster("wait", job)
    assert re.fullmatch(r"(rank 1 attempt \d pid \d+ \*\*\*\nand 1\n){2}", follower.communicate(timeout=60)[0])
    assert cluster.job(job)["training"]["restarts"] == 0
    for whole in (
        cluster.job_log(job),
        "".join(cluster("logs", job, f"--replica=launcher-{at}").stdout for at in "01"),
    ):
        assert sorted(re.findall(r"and (\d)", whole)) == ["0", "0", "2"]
        assert not re.search(r"\x1e|x1e|in wait", whole)
    assert "has no workers running" in cluster("stacks", job, status=2).stderr
