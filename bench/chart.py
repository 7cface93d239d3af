"""The README's chart: each provider's speed over XLA's, on a few cases of each op."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.case import Case
from bench.results import Run

# Routing has panels of its own, since its gains would flatten every other bar.
PANELS = (
    {
        "softmax 32768x4096": "softmax, width 4,096",
        "softmax 2670x50257": "softmax, width 50,257",
        "softmax 1024x131072": "softmax, width 131,072",
        "softmax 8x16x1024x1024 where": "softmax with a mask, 1,024 keys",
        "masked_softmax 2x16x2048x2048 causal": "causal softmax, 2,048 keys",
        "rms_norm 32768x4096": "RMSNorm, width 4,096",
        "add_rms_norm 32768x4096": "add + RMSNorm, width 4,096",
        "cross_entropy 1046x128256": "cross-entropy, 128,256 classes",
    },
    {
        "top_k_routing 16384x8 float32 Mixtral": "routing, 2 of 8 experts",
        "top_k_routing 16384x128 float32 gpt-oss": "routing, 4 of 128 experts",
        "top_k_routing 16384x256 float32 k=8": "routing, 8 of 256 experts",
    },
)
TITLES = {"forward": "Forward", "train": "Forward + backward"}
OURS, PEER, INK = "#1f6fd0", "#b4bac2", "#30343a"
BAR = 0.38
BACKDROP = {"facecolor": "white", "linewidth": 0, "pad": 0}


def _panel(axes: Axes, run: Run, rows: dict[str, Case], direction: str) -> None:
    for row, case in enumerate(rows.values()):
        baseline = run.value(case, direction, "xla")
        peer = run.best_peer(case, direction)
        for provider, offset, colour in (("jaxfused", -BAR / 2, OURS), (peer, BAR / 2, PEER)):
            time = provider and run.value(case, direction, provider)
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


def draw(run: Run, cases: list[Case], path: Path) -> None:
    by_name = {case.name: case for case in cases}
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    heights = [len(panel) for panel in PANELS]
    grid = figure.subplots(2, 2, sharex="row", sharey="row", height_ratios=heights)
    for panel, pair in zip(PANELS, grid, strict=True):
        rows = {label: by_name[name] for name, label in panel.items()}
        for direction, axes in zip(TITLES, pair, strict=True):
            _panel(axes, run, rows, direction)
    for title, axes in zip(TITLES.values(), grid[0], strict=True):
        axes.set_title(title, fontsize=11, color=INK, loc="left")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    title = f"Speed over plain JAX on {run.environment['card']} (longer is faster)"
    figure.suptitle(title, color=INK, weight="bold")
    figure.savefig(path, dpi=150)
