"""What a study hands back, and how it gets onto the page."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.harness.errors import BenchmarkError

BEGIN, END = "<!-- results -->\n", "<!-- /results -->"


@dataclass(frozen=True)
class Section:
    """The first row is the table's head. `draw` fills one panel, with accuracy on its y-axis."""

    title: str
    method: str
    rows: Sequence[Sequence[str]]
    draw: Callable[[Axes], None]
    missed: Sequence[str] = ()

    def markdown(self) -> str:
        head, *body = (f"| {' | '.join(row)} |" for row in self.rows)
        table = "\n".join([head, "|---" * len(self.rows[0]) + "|", *body])
        misses = (paragraph(f"**Missed:** {miss}") for miss in self.missed)
        return "\n\n".join([f"### {self.title}", paragraph(self.method), table, *misses])


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_long_words=False, break_on_hyphens=False)


def around_results(page: Path) -> tuple[str, str]:
    """The page up to the end of the first marker, and from the start of the second."""
    try:
        before, _, rest = page.read_text().partition(BEGIN)
    except OSError as error:
        raise BenchmarkError(f"{page} cannot be read: {error.strerror}") from None
    if END not in rest:
        raise BenchmarkError(f"{page} needs the lines {BEGIN.strip()} and {END}, between which the results go")
    return before + BEGIN, rest[rest.index(END) :]


def write(page: Path, introduction: str, sections: Sequence[Section]) -> None:
    picture = page.with_suffix(".png")
    _plot(sections).savefig(picture, dpi=100)
    link = f"![Test accuracy in each of the studies below]({picture.name})"
    results = "\n\n".join([paragraph(introduction), link, *(section.markdown() for section in sections)])
    before, after = around_results(page)
    page.write_text(f"{before}{results}\n{after}")


def _plot(sections: Iterable[Section]) -> Figure:
    figure = Figure(figsize=(11, 8), layout="constrained")
    for section, axes in zip(sections, figure.subplots(2, 2).flat, strict=True):
        section.draw(axes)
        axes.set(title=section.title, ylabel="Test accuracy", axisbelow=True)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(axis="y", color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    return figure
