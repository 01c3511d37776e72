"""The page's tables of figures, in Markdown."""

from collections.abc import Iterable, Sequence

from perf.results import Figure, Measurement, Results
from perf.scenarios import CELLS

Row = Sequence[str]

_MOST_ERROR_CHARACTERS = 200


def quantity(value: float, unit: str) -> str:
    """Three digits, or the whole number if that has more."""
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{number}{unit}" if unit.startswith("%") else f"{number} {unit}".rstrip()


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if not lines:
        return "Not measured."
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def fitted(words: str) -> str:
    """An error's words, fit for a table."""
    return " ".join(words.replace("|", "/").replace("<", "&lt;").split())[:_MOST_ERROR_CHARACTERS]


def cells(results: Results) -> str:
    def row(cell: str) -> Row:
        runs = results.measurements(cell)
        seconds = results.runs_of(cell)[0].cell.load.duration_seconds
        return (
            f"`{cell}`",
            _spread(results.rate(cell)),
            _number(results.median(cell, lambda run: run.broker_microseconds)),
            _number(results.median(cell, lambda run: run.client_microseconds)),
            _number(results.median(cell, lambda run: run.broker_bytes / 2**20)),
            _number(results.median(cell, _device_megabytes)),
            f"{len(runs)} × {seconds:g} s; {max(run.usage.steal_percent for run in runs):.0f}%",
        )

    header = "Cell", "msg/s", "Broker µs/msg", "Client µs/msg", "Broker MiB", "Device MB/s"
    return table((*header, "Runs; steal"), map(row, filter(results.rate, CELLS)))


def attempts(results: Results) -> str:
    """Those of mq's defaults."""
    rows = (
        (
            "" if at else str(run.cell.load.partitions),
            f"{attempt.rate:,.0f}",
            f"{attempt.seconds:g} s",
            _number(attempt.p99_ms),
            fitted(attempt.shortfall or "held"),
        )
        for run in results.runs
        if run.cell.synced and isinstance(run.outcome, Measurement)
        for at, attempt in enumerate(run.outcome.attempts)
    )
    return table(("Partitions", "msg/s", "For", "p99 ms", "Outcome"), rows)


def warm_ups(results: Results) -> str:
    rows = (
        (
            f"`{run.cell.name}`",
            f"{warm_up.seconds:.0f} s",
            "yes" if warm_up.levelled else "**no**",
            f"{warm_up.rates[0]:,}",
            ", ".join(f"{rate:,}" for rate in warm_up.rates[-3:]),
            f"{run.outcome.compiling_percent:.0f}%",
        )
        for run in results.runs
        if isinstance(run.outcome, Measurement) and (warm_up := run.outcome.warm_up)
    )
    header = "Cell", "Warm-up", "Levelled", "First msg/s", "Last three", "Compilers afterwards"
    return table(header, rows)


def _device_megabytes(run: Measurement) -> float | None:
    device = run.usage.device
    return (device.read_bytes + device.written_bytes) / run.seconds / 1e6 if device else None


def _number(value: float | None) -> str:
    return quantity(value, "") if value else ""


def _spread(figure: Figure | None) -> str:
    assert figure
    span = f" ({figure.lowest:,.0f} to {figure.highest:,.0f})"
    return f"{figure.median:,.0f}{span * (figure.lowest < figure.highest)}"
