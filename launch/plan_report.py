"""What `plan` prints and draws."""

import argparse
import math
import shlex
import textwrap
from pathlib import Path

from dispatch.messages import Stage
from dispatch.planning.profiles import Profile
from dispatch.planning.search import Goal, PoolPlan, Prediction, at_rate
from dispatch.planning.simulator import Simulator
from dispatch.planning.traffic import Arrival

_COLUMNS = "{:<16}{:>10}{:>12}{:>9}{:>9}{:>7}{:>14}"
_LOADS = (0.2, 0.5, 0.7, 0.85, 0.95)


def report(
    plan: PoolPlan, profile: Profile, goal: Goal, options: argparse.Namespace, enough: int | None
) -> str:
    steps = ", ".join(f"{1000 * s:.0f} ms in a batch of {n}" for n, s in profile.step.items())
    cost = "cost" if options.price else "hours" if profile.cores else "GPU-hours"
    lines = [
        textwrap.fill(f"The profile is {profile.origin}.", 100),
        f"Encoding takes {1000 * profile.encode:.0f} ms and decoding {1000 * profile.decode:.0f}. "
        f"Each of {profile.steps} steps takes {steps}.",
        *["It has no weights' sizes, so memory is not checked."] * (not profile.weights),
        *["It is a CPU's, so the plan is for that one machine."] * bool(profile.cores),
        "",
        _COLUMNS.format("Simulated", "", "most", f"at {goal.rate:g}/s", "", "", f"{cost} per"),
        _COLUMNS.format("", "pools", "requests/s", "p50", "p95", "busy", "1,000 images"),
        *(_row(name, prediction, goal, options.price) for name, prediction in _named(plan).items()),
        "",
    ]
    if best := plan.best:
        lines += [textwrap.fill(" ".join(_verdict(plan, best, goal, enough)), 100), ""]
        lines += [f"  {_command(best, options)}", ""]
    return "\n".join(lines)


def draw(plan: PoolPlan, goal: Goal, file: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for name, prediction in _named(plan).items():
        if isinstance(prediction, Prediction):
            rates = [load * prediction.capacity for load in _LOADS]
            p95 = [at_rate(prediction.setup, rate, goal.samples).percentile(95) for rate in rates]
            axes.plot(rates, p95, marker="o", label=f"{name}, {_pools(prediction)}")
    axes.axvline(goal.rate, color="grey", linestyle=":", label="the goal")
    if goal.p95 < math.inf:
        axes.axhline(goal.p95, color="grey", linestyle=":")
    axes.set(xlabel="requests a second", ylabel="p95, seconds", title="Simulated latency")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    figure.savefig(file, dpi=120)


def _named(plan: PoolPlan) -> dict[str, Prediction | str]:
    return {"split": plan.split, "fused": plan.fused, "whole replicas": plan.replicas}


def _counts(prediction: Prediction) -> dict[Stage, int]:
    sizes = prediction.setup.sizes
    return {stage: sizes[stage].most if stage in sizes else 0 for stage in Stage}


def _pools(prediction: Prediction) -> str:
    return "/".join(map(str, _counts(prediction).values()))


def _row(name: str, prediction: Prediction | str, goal: Goal, price: float | None) -> str:
    if isinstance(prediction, str):
        return f"{name:<16}does not fit: {prediction.partition(';')[0]}"
    images = min(goal.rate, prediction.capacity) * goal.samples * 3600
    cost = f"{1000 * max(prediction.gpus, 1) * (price or 1) / images:.3g}"
    times = ["overload", "", ""]
    if outcome := prediction.at_rate:
        times = [f"{outcome.percentile(n):.3g} s" for n in (50, 95)]
        times.append(f"{outcome.utilisation:.0%}")
    return _COLUMNS.format(name, _pools(prediction), f"{prediction.capacity:.3g}", *times, cost)


def _verdict(plan: PoolPlan, best: Prediction, goal: Goal, enough: int | None) -> list[str]:
    said = ["Fusing wins: separate pools would gain nothing here."]
    if best is not plan.fused:
        fits = isinstance(plan.fused, Prediction)
        said = [f"Splitting wins{'' if fits else ', as the whole pipeline fits no GPU'}."]
    # The first requests are slower, while the server finds out what sharing their steps gains.
    lone = [Arrival(0, "", goal.samples)] * (30 if best.setup.degrees[1] > 1 else 1)
    alone = min(Simulator(best.setup).run(lone, clients=1).latencies)
    if alone > goal.p95:
        said.append(f"The target cannot be met: a request takes {alone:.3g} s even alone.")
    elif not best.meets(goal):
        said.append("The target is missed; it needs more devices, or a lower rate.")
    elif enough and enough < best.setup.gpus:
        said.append(f"The target is met, as it would be with --gpus {enough}.")
    else:
        said.append("The target is met.")
    if best.coordinator > 0.8:
        said.append("One coordinator is at its limit here; run several servers.")
    return said


def _command(best: Prediction, options: argparse.Namespace) -> str:
    model = options.model or ("MODEL" if options.profile else None)
    given = {"model": model, "revision": options.revision, "base-model": options.base_model}
    given |= {name: getattr(options, name) for name in ("device", "dtype", "variant", "quantize")}
    given |= {"parallel": options.parallel if best.setup.degrees[1] > 1 else None}
    given |= {f"{stage}s": str(count) for stage, count in _counts(best).items()}
    flags = [w for k, v in given.items() if v not in (None, "auto") for w in (f"--{k}", v)]
    flags += [word for pair in options.component for word in ("--component", pair)]
    flags += ["--trust-remote-code"] * options.trust_remote_code
    flags += ["--allow-pickle"] * options.allow_pickle
    flags += ["--default", f"num_inference_steps={options.steps}"] * bool(options.steps)
    return shlex.join(["triptych", "serve", *flags])
