"""Pictures of the suite's results."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

TIMELINE_SECONDS = 8


def draw(results: dict[str, Any], folder: Path) -> None:
    raced = {name: part for name, part in results.items() if "contenders" in part}
    if raced:
        _throughput(raced).savefig(folder / "throughput.png")
    if small := results.get("latency"):
        _curves(small["curves"]).savefig(folder / "latency.png")
        name, run = list(small["saturated"].items())[-1]
        _timeline(name, run["timeline"]).savefig(folder / "timeline.png")


def _throughput(raced: dict[str, Any]) -> Figure:
    figure = Figure((2.5 + 2.2 * len(raced), 4.4), layout="constrained")
    figure.suptitle("Images a second: the median round, with the least and the most")
    every = figure.subplots(1, len(raced), sharey=True, squeeze=False)[0]
    for axes, (workload, part) in zip(every, raced.items(), strict=True):
        for name, r in sorted(part["contenders"].items()):
            reach = [[r["median"] - r["least"]], [r["most"] - r["median"]]]
            colour = "tab:blue" if name.startswith("triptych") else "silver"
            axes.barh(name, r["median"], xerr=reach, color=colour)
        axes.set_title(workload)
    return figure


def _curves(curves: dict[str, list[Any]]) -> Figure:
    figure = Figure((7, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        rates = [point["images_per_second"] for point in points]
        axes.plot(rates, [point["seconds"]["p50"] for point in points], "o-", label=name)
    axes.set(xlabel="images a second", ylabel="median seconds", title="small, with 1 to 16 clients")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def _timeline(name: str, spans: list[Any]) -> Figure:
    """A row for each slot that was in use, and a bar for each hand-out."""
    lanes: defaultdict[str, list[list[tuple[float, float]]]] = defaultdict(list)
    for worker, began, ended in sorted(spans, key=lambda span: span[1]):
        lane = next((lane for lane in lanes[worker] if sum(lane[-1]) <= began + 1e-6), None)
        if lane is None:
            lanes[worker].append(lane := [])
        lane.append((began, ended - began))
    figure = Figure((10, 4.4), layout="constrained")
    axes = figure.subplots()
    for row, rows in enumerate(lanes.values()):
        height = 0.9 / len(rows)
        for place, lane in enumerate(rows):
            band = row - 0.45 + place * height, height
            axes.broken_barh(lane, band, facecolor=f"C{row}", edgecolor="white", linewidth=0.4)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set(xlim=(0, TIMELINE_SECONDS), xlabel="seconds", title=f"Samples held: {name}")
    axes.invert_yaxis()
    return figure
