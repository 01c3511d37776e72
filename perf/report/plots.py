"""The page's two pictures."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from perf.cell import System
from perf.report.tables import COMPARISONS
from perf.results import Results
from perf.scenarios import CELLS, CURVE_FRACTIONS, KAFKA_PEAKS, curve_point

_COLOURS = {
    System.MQ: "#0072b2",
    System.KAFKA: "#d55e00",
    System.NATS: "#009e73",
    System.BARE: "#999999",
}
_POINTS = [name for name, cell in CELLS.items() if cell.share]
_MQ_PEAKS = {1: ("mq",), 3: ("mq-3",)}


def throughput(results: Results, file: Path) -> None:
    """A panel for each comparison. A bar is the median, and its whisker the range."""
    heights = [len(cells) + 0.5 for cells in COMPARISONS.values()]
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    panels = figure.subplots(len(heights), height_ratios=heights)
    for axes, (work, cells) in zip(panels, COMPARISONS.items(), strict=True):
        for name in cells:
            if rate := results.rate(name):
                cell, path = results.runs_of(name)[0].cell, results.measurements(name)[0].path
                system = cell.broker.system
                label = f"{system}, {path if system in (System.MQ, System.BARE) else cell.driver}"
                whisker = [[rate.median - rate.lowest], [rate.highest - rate.median]]
                axes.barh(label, rate.median, xerr=whisker, color=_COLOURS[system], height=0.7)
        axes.invert_yaxis()
        _finish(axes, work)
    figure.supxlabel("Messages a second", size="medium")
    figure.savefig(file, dpi=100)


def latency(results: Results, file: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (nodes, title) in zip(panels, ((1, "One node"), (3, "Three nodes")), strict=True):
        for system, peaks in ((System.MQ, _MQ_PEAKS), (System.KAFKA, KAFKA_PEAKS)):
            _draw_curve(axes, results, system, nodes)
            if rates := [rate.median for cell in peaks[nodes] if (rate := results.rate(cell))]:
                axes.axvline(
                    max(rates), color=_COLOURS[system], ls=":", label=f"{system}, peak ingest"
                )
        axes.set_ylim(
            1, 1.3 * max([50, *(p99.highest for c in _POINTS if (p99 := results.p99(c)))])
        )
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", alpha=0.3)
        axes.set_xlabel("Messages a second")
        _finish(axes, title)
    panels[0].set_ylabel("p99 end to end, ms")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(file, dpi=100)


def _draw_curve(axes: Axes, results: Results, system: System, nodes: int) -> None:
    cells = [curve_point(system, nodes, fraction) for fraction in CURVE_FRACTIONS]
    points = [(rate, p99) for c in cells if (rate := results.rate(c)) and (p99 := results.p99(c))]
    axes.errorbar(
        [rate.median for rate, _ in points],
        [p99.median for _, p99 in points],
        yerr=[[p.median - p.lowest for _, p in points], [p.highest - p.median for _, p in points]],
        color=_COLOURS[system],
        marker="o",
        capsize=3,
        label=system,
    )


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", size="medium", weight="bold")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
