import io
import itertools
import re

import pytest

from covey.core.console.terminal import RoundLines, StepLines, read_round_line
from covey.jobs.progress import ProgressBar


def test_plain_lines_estimate_from_the_rounds_after_the_first(capsys):
    lines = RoundLines(clock=iter([500, 565, 630, 695]).__next__)
    lines.begin(6, 10)
    for round in range(7, 11):
        lines.commit({"round": round, **({"loss": 0.5} if round < 9 else {})})
    said = capsys.readouterr().err.splitlines()
    assert said[1:] == [
        "round 7/10  loss=0.5",
        "round 8/10  loss=0.5  (2m10s left)",
        "round 9/10  (1m5s left)",
        "round 10/10",
    ]
    assert list(map(read_round_line, said)) == [
        None,
        (7, 10, "loss=0.5", ""),
        (8, 10, "loss=0.5", "2m10s left"),
        (9, 10, "", "1m5s left"),
        (10, 10, "", ""),
    ]


def test_steps_get_a_line_every_half_minute(capsys):
    lines = StepLines(5000, clock=lambda: step)
    for step in range(1, 70):
        lines.commit(step)
    assert capsys.readouterr().err == "covey: step 31/5,000  (1h22m left)\ncovey: step 61/5,000  (1h22m left)\n"


def test_a_followed_log_moves_the_bar_and_keeps_its_other_lines(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    many = "  ".join(f"metric_{number}=0.5" for number in range(9))
    log = f"round 1/9  a=1\nround about\nround 2/9  [red]b=2  {many}  (7m left)\nthe end"
    bar = ProgressBar()
    for piece in itertools.zip_longest(*[iter(log)] * 5, fillvalue=""):
        bar.relay("".join(piece))
    bar.close()
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", screen.getvalue())
    assert re.search(r"round 2/9 [━╸╺ ]+ 7m left \[red\]b=2", text)
    assert ("round about\n" in text, text.endswith("the end"), "round 1/9  a" in text) == (True, True, False)


@pytest.mark.services
def test_a_launched_script_says_how_far_it_is(covey):
    script = """
        import time
        from covey import elastic
        from covey.core.console import terminal

        terminal._STEP_LINE_SECONDS = 0
        for batch in elastic.State().batches(1000, batch_size=3, epochs=4):
            time.sleep(0.1)
            if batch.step == 2:
                break
    """
    said = covey("launch", "--cold-start", covey.write("train.py", script)).stderr
    assert re.fullmatch(r"covey: step 2/1,336  \(\w+ left\)", said.splitlines()[0])
