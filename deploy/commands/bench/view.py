"""What `lockstep bench` prints: each run's figures, and a sweep's chart."""

import shutil
from collections.abc import Iterator, Sequence

import plotext

from lockstep.deploy.commands.bench.figures import Figures
from lockstep.deploy.commands.bench.flags import LATENCIES

_CHART_ROWS, _MOST_CHART_COLUMNS = 20, 100


def name_load(figures: Figures) -> str:
    clients, rate = figures["max_concurrency"], figures["request_rate"]
    parts = [f"{clients} at once"] * bool(clients) + ([] if rate == "inf" else [f"{rate:g} a second"])
    return ", ".join(parts) or "all at once"


def describe(figures: Figures, percentiles: Sequence[float]) -> Iterator[str]:
    failed = f", and {figures['failed']} failed" if figures["failed"] else ""
    yield f"{name_load(figures).capitalize()}: {figures['completed']} requests in {figures['duration']:.1f} s{failed}"
    goodput = "" if figures["request_goodput"] is None else f" ({figures['request_goodput']:.2f} within the limits)"
    yield (
        f"  {figures['request_throughput']:.2f} requests/s{goodput}, {figures['output_throughput']:,.1f} output "
        f"tokens/s, {figures['total_token_throughput']:,.1f} total tokens/s"
    )
    statistics = ["mean", "median", *(f"p{rank:g}" for rank in percentiles)]
    yield f"  {'ms':6}" + "".join(f"{statistic:>10}" for statistic in statistics)
    for name in LATENCIES:
        if f"mean_{name}_ms" in figures:
            yield f"  {name.upper():6}" + "".join(f"{figures[f'{each}_{name}_ms']:10,.1f}" for each in statistics)


def draw(sweep: Sequence[Figures]) -> str:
    """Draw throughput against the median time that a request takes, with each run's number at its point."""
    points = [(each["median_e2el_ms"], each["output_throughput"]) for each in sweep]
    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(min(shutil.get_terminal_size().columns, _MOST_CHART_COLUMNS), _CHART_ROWS)
    plotext.plot(*zip(*points, strict=True), marker=".")
    for number, point in enumerate(points, 1):
        plotext.text(str(number), *point)
    plotext.ylim(0, 1.05 * max(throughput for _, throughput in points))
    plotext.title("Output tokens/s against the median latency of a request, in ms")
    key = "   ".join(f"{number}: {name_load(each)}" for number, each in enumerate(sweep, 1))
    return f"{plotext.uncolorize(plotext.build())}{key}"
