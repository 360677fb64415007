"""A launcher's copy of `metrics.jsonl`, against a plain dict."""

import asyncio
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from covey.elastic.launcher.storage import metrics_log
from covey.elastic.launcher.storage.metrics_log import MetricsLog
from covey.protocol.job_files import metrics_files

STEPS = st.integers(0, 12)
ROWS = st.dictionaries(STEPS, st.dictionaries(st.sampled_from(["a", "b", "é\n"]), st.integers(0, 10**6)), max_size=4)
ACTIONS = st.tuples(st.just("add"), ROWS, st.booleans()) | st.tuples(st.sampled_from(["rewind", "store"]), STEPS)


def lines(rows):
    return "".join(json.dumps({"step": step, **row}) + "\n" for step, row in rows).encode()


@settings(max_examples=60)
@given(st.lists(ACTIONS, max_size=12))
def test_each_step_has_one_line_in_memory_on_disk_and_for_the_next_launcher(tmp_path_factory, actions):
    async def play():
        out = tmp_path_factory.mktemp("out")
        log, rows = MetricsLog(out), {}
        for action in [("add", {0: {"a": 0}}, True), *actions, ("store", 3)]:
            match action:
                case "add", new, overrides:
                    log.add(lines(new.items()), overrides=overrides)
                    for step, row in new.items():
                        rows[step] = rows.get(step, {}) | row | ({} if overrides else rows.get(step, {}))
                case "rewind", last:
                    log.rewind(last)
                    rows = {step: row for step, row in rows.items() if step <= last}
                case "store", step:
                    await log.store(step)
                    assert (out / "metrics.jsonl").read_bytes() == lines(sorted(rows.items()))
        successor = MetricsLog(out)
        await successor.load()
        await successor.store(0)
        (copy,) = (out / "checkpoints").iterdir()
        assert copy.read_bytes() == successor.text() == lines(sorted(rows.items()))

    asyncio.run(play())


@given(st.lists(st.binary(max_size=8) | st.sampled_from([b'{"step": 1', b'{"step": 2', b', "step": []', b"}", b"\n"])))
def test_damaged_lines_are_left_out(tmp_path_factory, pieces):
    text = b'{"step": 0}\n' + b"".join(pieces) + b'\n{"step": 999}\n'
    added, replaced = (MetricsLog(tmp_path_factory.getbasetemp()) for _ in range(2))
    added.add(text)
    asyncio.run(replaced.replace(text))
    for log in (added, replaced):
        steps = [json.loads(line)["step"] for line in log.text().splitlines()]
        assert steps == sorted({0, 999, *steps})


def test_the_file_has_a_limit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(metrics_log, "MAX_BYTES", 30)
    log = MetricsLog(tmp_path)
    for step in range(9):
        log.add(lines([(step, {"a": 1})]))
    assert log.text().count(b"\n") == 2
    assert capsys.readouterr().err.count("has reached its limit") == 1


def test_the_newest_copy_is_the_one_with_the_latest_step():
    names = [f"checkpoints/{metrics_files.name_for(step, 'abcdef01')}" for step in (9, 10**10, 11)]
    assert metrics_files.newest_among([*names, "work/metrics-99999999999-abcdef01.jsonl"]) == names[1]
    assert metrics_files.newest_among(["checkpoints/metrics-1.jsonl"]) is None
