"""Compare the strategies on Fashion-MNIST, and rewrite the results in docs/strategies.md and their figure.

Exits with 1 if a robust strategy does not withstand the attack.
"""

import argparse
import logging
import sys
from pathlib import Path

from benchmarks.harness.command import REPOSITORY
from benchmarks.harness.errors import BenchmarkError
from benchmarks.study import attack, page, privacy, skew, stragglers
from benchmarks.study.trial import Size
from examples.fashion_mnist.fashion import DataError

INTRODUCTION = """
    `python -m benchmarks.strategies` measures all of this and writes it here, in about ten minutes on two cores.
    Accuracy is on the test images, as the mean over the last tenth of a run's rounds. The runs are short and the
    networks small, so compare figures only within a table.
"""


def publish(path: Path, size: Size) -> list[page.Section]:
    page.around_results(path)  # A page that cannot take the results is better found before the runs.
    sections = []
    for study in (skew, attack, stragglers, privacy):
        print(study.__doc__, file=sys.stderr)
        sections.append(study.measure(size))
        print(sections[-1].markdown(), end="\n\n", flush=True)
    page.write(path, INTRODUCTION, sections)
    return sections


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.strategies", description=__doc__).parse_args()
    logging.getLogger("covey").setLevel(logging.ERROR)  # It would warn of each planned attack and skipped round.
    try:
        sections = publish(REPOSITORY / "docs" / "strategies.md", Size())
    except (BenchmarkError, DataError) as error:
        raise SystemExit(str(error)) from None
    if missed := [miss for section in sections for miss in section.missed]:
        raise SystemExit("\n".join(f"Missed: {miss}" for miss in missed))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
