"""How long an output is, at which rate it plays, and which frames of a video go into it."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.config.model import ModelSettings
from engine.errors import invalid
from engine.requests.request import Request
from stages.media.clips import MAX_FPS, Clip, Recording
from stages.media.fields import keyword_for
from stages.probe.results import Interface, Task

DEFAULT_FPS = 16


@dataclass(frozen=True)
class Timing:
    fps: float = DEFAULT_FPS
    frames: int | None = None
    """The output is to have so many. None leaves that to the pipeline."""
    seconds: float | None = None
    """This is the length of a sound that is made by itself."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    times: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For each video among the inputs, these are the times of the frames that are used."""


def usual_fps(interface: Interface, task: Task) -> float:
    """A model that makes sound must play at the rate that it assumes, or the two drift apart."""
    return (interface.sample_rate and task.default_fps) or DEFAULT_FPS


def model_frames(frames: int, interface: Interface) -> int:
    """Round a count up to one that the model can make. The decoder drops the extra frames."""
    return frames + (1 - frames) % interface.frame_multiple


def choose_timing(
    request: Request,
    task: Task,
    interface: Interface,
    config: ModelSettings,
    files: Mapping[str, object],
) -> Timing:
    if (request.num_frames or 0) > config.max_frames:
        raise invalid("num_frames", f"must be at most {config.max_frames} (--max-frames)")
    if interface.sound_only:
        return _of_a_sound(request, task, config, files.get("audio"))
    if request.duration and not interface.video:
        raise invalid("duration", f"{interface.pipeline} makes images")
    if request.duration and request.num_frames:
        raise invalid("duration", "cannot be given with num_frames")

    clips = {name: file for name, file in files.items() if isinstance(file, Clip)}
    asked = _asked_fps(request, interface)
    fps = asked or next((clip.fps for clip in clips.values()), usual_fps(interface, task))
    frames, cause = request.num_frames, "num_frames"
    if request.duration:
        frames, cause = max(1, round(request.duration * fps)), "duration"
    available = 0
    for name, lead in list(clips.items())[:1]:
        available = max(1, round(lead.duration * fps)) if asked else len(lead.times)
        if not frames:
            frames, cause = available, name
        elif frames > available and "num_frames" not in task.parameters:
            raise invalid(cause, f"asks for {frames} frames, and {name} has only {available}")
    if frames and frames > config.max_frames:
        advice = "; give num_frames, duration or a lower fps" * (cause in clips)
        problem = f"{frames} frames are over {config.max_frames} (--max-frames)"
        raise invalid(cause, problem + advice)
    if interface.sample_rate:
        cause = cause if frames else "fps"
        _require_short(cause, (frames or task.default_frames or 1) / fps, config)

    arguments: dict[str, Any] = {}
    if frames and ("num_frames" in task.parameters or not (clips or frames == 1)):
        arguments["num_frames"] = model_frames(frames, interface)
    if "fps" in task.parameters and (request.fps or interface.sample_rate):
        arguments["fps"] = fps
    if "frame_rate" in task.parameters and interface.sample_rate:
        arguments["frame_rate"] = float(fps)
    times = _times(clips, min(frames or 0, available), asked, interface) if clips else {}
    return Timing(fps, frames, None, arguments, times)


def _asked_fps(request: Request, interface: Interface) -> float | None:
    told = request.pipeline_args.get("frame_rate") if interface.sample_rate else None
    if not isinstance(told, int | float):
        return request.fps
    if request.fps not in (None, told) or not 1 <= told <= MAX_FPS:
        raise invalid("pipeline_args.frame_rate", f"must be from 1 to {MAX_FPS}, and equal to fps")
    return told


def _times(
    clips: Mapping[str, Clip], count: int, fps: float | None, interface: Interface
) -> dict[str, Sequence[float]]:
    """The first video leads. Another goes with it frame by frame if it has as many, or by time."""
    (first, lead), *others = clips.items()
    own = lead.times_at([index / fps for index in range(count)]) if fps else [*lead.times[:count]]
    own += own[-1:] * (model_frames(count, interface) - count)
    times: dict[str, Sequence[float]] = {first: own}
    for name, clip in others:
        offsets = [time - lead.times[0] for time in own]
        if len(clip.times) == len(lead.times):
            times[name] = [clip.times[bisect.bisect_left(lead.times, time)] for time in own]
        elif offsets[-1] <= clip.duration:
            times[name] = clip.times_at(offsets)
        else:
            problem = f"lasts {clip.duration:.2f} s, and {offsets[-1]:.2f} s of {first} are used"
            raise invalid(name, problem)
    return times


def _of_a_sound(request: Request, task: Task, config: ModelSettings, source: object) -> Timing:
    for name in ("fps", "num_frames"):
        if getattr(request, name):
            raise invalid(name, f"{task.pipeline} makes sound; give a duration")
    if not (keyword := keyword_for("duration", task.parameters)):
        if request.duration:
            raise invalid("duration", f"{task.pipeline} does not take this")
        return Timing()
    if request.pipeline_args.get(keyword) is not None:
        if request.duration:
            raise invalid("duration", f"cannot be given with pipeline_args.{keyword}")
        return Timing()
    if isinstance(source, Recording):
        # Some pipelines make as much as they are given, whatever they are asked for.
        _require_short("audio", source.duration, config)
    seconds = request.duration or (source.duration if isinstance(source, Recording) else None)
    if not seconds:
        return Timing(seconds=task.default_duration)
    _require_short("duration", seconds, config)
    # Stable Audio takes the moments at which the sound starts and ends.
    start = request.pipeline_args.get(keyword.replace("end", "start"))
    end = seconds + start if isinstance(start, int | float) else seconds
    return Timing(seconds=seconds, arguments={keyword: float(end)})


def _require_short(field: str, seconds: float, config: ModelSettings) -> None:
    if seconds > config.max_seconds:
        problem = f"{seconds:.4g} s of sound are over {config.max_seconds:g} (--max-seconds)"
        raise invalid(field, problem)
