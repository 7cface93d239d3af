"""The charts: speed over XLA's on a few cases of each op, and every share of the ceiling."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.case import Case
from bench.cases import OPS
from bench.results import Results

TITLES = {"forward": "Forward", "train": "Forward + backward"}
OURS, PEER, INK = "#1f6fd0", "#b4bac2", "#30343a"
BAR = 0.38
BACKDROP = {"facecolor": "white", "linewidth": 0, "pad": 0}


def _panel(axes: Axes, results: Results, rows: dict[str, Case], direction: str) -> None:
    for row, case in enumerate(rows.values()):
        baseline = results.value(case, direction, "xla")
        peer = results.best_peer(case, direction)
        for provider, offset, colour in (("jaxfused", -BAR / 2, OURS), (peer, BAR / 2, PEER)):
            time = provider and results.value(case, direction, provider)
            if baseline and time:
                ours = provider == "jaxfused"
                legend = "jaxfused" if ours else "fastest other library"
                bars = axes.barh(row + offset, baseline / time, BAR, color=colour, label=legend)
                label = f"{baseline / time:.1f}x" + ("" if ours else f"  {provider}")
                weight = "bold" if ours else "normal"
                axes.bar_label(
                    bars, [label], padding=3, fontsize=8, color=INK, weight=weight, bbox=BACKDROP
                )
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":", label="plain JAX (XLA)", zorder=0)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.25)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(left=False, labelsize=9, colors=INK)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _panels(results: Results, cases: list[Case]) -> list[dict[str, Case]]:
    """Cases by label. Ops that select have their own panel: their gains would flatten the rest."""
    by_name = {case.name: case for case in cases if results.value(case, "forward", "xla")}
    panels = (
        {
            label: by_name[name]
            for op in OPS
            for name, label in op.chart.items()
            if op.selects == selects and name in by_name
        }
        for selects in (False, True)
    )
    return [panel for panel in panels if panel]


def draw(results: Results, cases: list[Case], path: Path) -> None:
    """Draws nothing if the results have none of the chart's cases."""
    panels = _panels(results, cases)
    if not panels:
        return
    heights = [len(panel) for panel in panels]
    figure = Figure(figsize=(10, 1.5 + 0.45 * sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(panels), 2, sharex="row", sharey="row", height_ratios=heights, squeeze=False
    )
    for rows, pair in zip(panels, grid, strict=True):
        for direction, axes in zip(TITLES, pair, strict=True):
            _panel(axes, results, rows, direction)
    for title, axes in zip(TITLES.values(), grid[0], strict=True):
        axes.set_title(title, fontsize=11, color=INK, loc="left")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    title = f"Speed over plain JAX on {results.runs[0].card} (longer is faster)"
    figure.suptitle(title, color=INK, weight="bold")
    figure.savefig(path, dpi=150)


def draw_shares(results: Results, cases: list[Case], path: Path) -> None:
    """Every case that the memory bounds, by the length of its rows."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for direction, axes in zip(TITLES, figure.subplots(1, 2, sharey=True), strict=True):
        for provider, label, colour in (
            ("xla", "plain JAX (XLA)", PEER),
            ("jaxfused", "jaxfused", OURS),
        ):
            points = [
                (case.shape[case.axis], share)
                for case in cases
                if case.memory_bound
                and (share := results.value(case, direction, provider, "share"))
            ]
            if not points:
                return
            axes.scatter(*zip(*points, strict=True), s=16, color=colour, label=label, linewidth=0)
        axes.axhline(1, color=INK, linewidth=0.8, linestyle=":", zorder=0)
        axes.set(xscale="log", xlabel="length of a row", ylim=(0, 1.1))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.set_title(TITLES[direction], fontsize=11, color=INK, loc="left")
        axes.tick_params(labelsize=9, colors=INK)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    title = f"Share of the memory ceiling on {results.runs[0].card}, a dot for each case"
    figure.suptitle(title, color=INK, weight="bold")
    figure.savefig(path, dpi=150)
