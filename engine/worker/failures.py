"""What a sample's exception means to the user, and which field is to blame, if any is."""

import re

from engine.errors import JobError, invalid
from engine.requests.request import INPUT_FIELDS, Request
from stages.cut.run import Run
from stages.errors import BadRequest, one_line
from stages.media.fields import field_for
from stages.runtime.faults import is_out_of_memory
from stages.work import Work

_OWN_ARGUMENTS = {
    *Request.model_fields,
    "max_area",
    "controlnet_conditioning_scale",
    "control_mode",
    "frame_rate",
    "initial_audio_sampling_rate",
}


def explain(error: Exception, run: Run, work: Work) -> JobError:
    message = one_line(error)
    if is_out_of_memory(error):
        return JobError("out_of_memory", f"out of memory; try a smaller size: {message}")
    if isinstance(error, BadRequest):
        return invalid(error.field, error.problem)
    began, described = run.tokens is not None, f"{type(error).__name__}: {message}"
    # A pipeline that refuses its arguments usually says which.
    refused = not began and isinstance(error, ValueError | TypeError)
    named = (word for word in re.findall(r"\w+", message) if word in work.arguments)
    if refused and (field := next(named, None)):
        return JobError("invalid_request", message, field_for(field))
    # The model's own scheduler, and a plain picture, were tried at the start.
    if work.recipe.scheduler and not run.step:
        return invalid("scheduler", f"does not suit this model or these arguments: {described}")
    if not began and isinstance(error, IndexError) and "clip_skip" in work.arguments:
        return invalid("clip_skip", "the text encoder has fewer layers than that")
    fields = set(map(field_for, work.arguments))
    if fields - _OWN_ARGUMENTS and (not run.step or isinstance(error, ValueError)):
        failed = "fails" if run.step else "could not start"
        return invalid("pipeline_args", f"the pipeline {failed} with these: {described}")
    single = work.arguments.get("num_inference_steps") == 1
    if single and not began and isinstance(error, ZeroDivisionError | IndexError):
        return invalid("num_inference_steps", f"the pipeline needs more than one ({described})")
    if not began and (field := next((f for f in INPUT_FIELDS if f in fields), None)):
        problem = "the pipeline could not start from it; it may be too small"
        return invalid(field, f"{problem} ({described})")
    return invalid(None, message) if refused else JobError("generation_failed", described)
