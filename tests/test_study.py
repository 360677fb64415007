import pytest

from benchmarks import strategies
from benchmarks.harness.errors import BenchmarkError
from benchmarks.study.trial import Size

TINY = Size(rounds=4, hidden=16, seeds=1, epsilons=[1], workers=0)


def accuracies(section, column):
    head, *rows = section.rows
    return {row[0]: float(row[head.index(column)].partition("%")[0]) for row in rows}


@pytest.mark.services
def test_the_study_learns_and_rewrites_only_its_part_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- results -->\nStale\n<!-- /results -->\nAfter\n")
    skew, attack, stragglers, privacy = sections = strategies.publish(page, TINY)

    unlike = accuracies(skew, "Accuracy")
    del unlike["Krum"]  # It keeps one client's model, which has seen few of the labels.
    assert min(unlike.values()) > 20  # Guessing gets 10.
    attacked = accuracies(attack, "Attacked")
    assert attacked.pop("FedAvg") < 20
    assert min(*attacked.values(), *accuracies(attack, "Clean").values()) > 45
    assert min(accuracies(stragglers, "Accuracy").values()) > 45
    assert min(accuracies(privacy, "Accuracy").values()) > 20

    text = page.read_text()
    assert text.startswith("Before\n<!-- results -->\n")
    assert text.endswith("\n<!-- /results -->\nAfter\n")
    assert "Stale" not in text
    assert all(section.markdown() in text for section in sections)
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


def test_a_page_without_markers_is_refused(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- results -->\n")
    with pytest.raises(BenchmarkError, match="needs the lines"):
        strategies.publish(page, TINY)
