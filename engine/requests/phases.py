"""A job's phases, and how each goes on from the result of the one before."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dispatch.messages import JobId, Submitted
from engine.config.model import ModelConfig
from engine.errors import invalid
from engine.requests.adapters import OwnLora
from engine.requests.catalog import ListedModel
from engine.requests.choices import choose_task
from engine.requests.reader import Inputs, Uploaded
from engine.requests.request import INCOMING, PhaseRequest, Request, blaming_phase
from engine.requests.spec import Found, Spec, specify
from stages.media.rendering import LATENTS, Media
from stages.media.uploads import Latents, Upload
from stages.probe.results import Interface
from stages.recipe import Lora


@dataclass(frozen=True)
class Phase:
    """One call of a pipeline within a job, with all that it needs but the result before it."""

    number: int
    """The request itself is 0, and `then[0]` is 1."""
    request: Request
    interface: Interface
    config: ModelConfig
    inputs: Inputs
    found: Found
    ends_at: float | None = None
    """It hands its latents over at this share of the steps."""
    is_last: bool = True

    @property
    def starts_at(self) -> float | None:
        return self.request.denoising_start if isinstance(self.request, PhaseRequest) else None

    def first_spec(self, job: JobId) -> Spec:
        return self._spec(self.request, job, self.inputs)

    def spec_after(self, before: Spec, job: JobId, sample: int, result: Media | None) -> Spec:
        """Specify one sample. Without a `result` it is only for checks, with the expected size."""
        changes: dict[str, Any] = {"seed": (self.request.seed or 0) + sample}
        size = (result.width, result.height) if result and result.width else before.size
        incoming = (Latents if self.starts_at else Upload)(result.data if result else b"", *size)
        if self.starts_at:
            changes |= {"width": before.output_spec.width, "height": before.output_spec.height}
        with blaming_phase(self.number):
            request = self.request.model_copy(update=changes)
            spec = self._spec(request, job, self.inputs.after(incoming))
        if not self.starts_at:
            return spec
        stretch, planned = before.output_spec.stretch, before.output_spec.planned
        output_spec = replace(spec.output_spec, stretch=stretch, planned=planned)
        return replace(spec, output_spec=output_spec, size=before.size)

    def _spec(self, request: Request, job: JobId, inputs: Inputs) -> Spec:
        shares = self.starts_at, self.ends_at
        spec = specify(request, job, self.interface, self.config, inputs, self.found, shares)
        if self.is_last:
            return spec
        # A picture that is handed on loses nothing to compression, and needs no settings.
        form = LATENTS if self.ends_at else "png"
        return replace(spec, output_spec=replace(spec.output_spec, format=form, settings=None))


@dataclass(frozen=True)
class Plan:
    """A job as it will run. Most have only one phase."""

    specs: Sequence[Spec]
    """The first is run as it is. The others stand for one sample, with pictures yet to be made."""
    later: Sequence[Phase] = ()
    warnings: Sequence[str] = ()
    settings: Mapping[str, Any] | None = None
    """The outputs of a chain carry these, unless they are to carry none."""
    models: Sequence[ListedModel] = ()
    """It was checked against these, and runs on them even if their names pass to others."""
    uploaded: Uploaded = field(default_factory=dict)

    @property
    def demand(self) -> Submitted:
        first, *others = (spec.demand for spec in self.specs)
        if not others:
            return first
        return replace(first, work=first.work + first.samples * sum(o.work for o in others))

    @property
    def outputs(self) -> int:
        return self.specs[0].demand.samples * self.specs[-1].layers

    @property
    def loras(self) -> tuple[Lora, ...]:
        return tuple(lora for spec in self.specs for lora in spec.recipe.loras)

    def own_among(self, loras: Iterable[OwnLora]) -> tuple[OwnLora, ...]:
        used = {(s.demand.model, o.name, o.digest) for s in self.specs for o in s.recipe.loras}
        return tuple(own for own in loras if (own.model, own.name, own.sha256) in used)

    def on_disk(self) -> "Plan":
        """Give the plan of a job whose large outputs nobody needs in memory."""
        *earlier, last = self.specs
        last = replace(last, output_spec=replace(last.output_spec, on_disk=True))
        return replace(self, specs=[*earlier, last])

    def spec_after(self, number: int, before: Spec, sample: int, result: Media) -> Spec:
        """Specify phase `number` of one sample, under an id that no job can have."""
        job = self.specs[0].demand.job
        own = JobId(job.tenant, f"{job.name}/{number}/{sample}")
        spec = self.later[number - 1].spec_after(before, own, sample, result)
        if result.withheld or before.output_spec.withheld:
            spec = replace(spec, output_spec=replace(spec.output_spec, withheld=True))
        if number < len(self.later):
            return spec
        settings = self.settings and _for_sample(self.settings, sample)
        on_disk = self.specs[-1].output_spec.on_disk
        output_spec = replace(spec.output_spec, settings=settings, on_disk=on_disk)
        return replace(spec, output_spec=output_spec)


def check_handover(before: Phase, phase: Phase) -> None:
    """Refuse a phase that cannot start from what the one before it makes."""
    request = phase.request
    if before.interface.makes != "images" and before.request.num_frames != 1:
        made = "a video" if before.interface.video else "sound"
        raise invalid(None, f"the phase before makes {made}, and a phase starts from a picture")
    if choose_task(before.request, before.interface).default_layers:
        raise invalid(None, "the phase before makes layers, and a phase starts from one picture")
    if not phase.starts_at:
        return
    if "denoising_start" not in (task := choose_task(request, phase.interface)).parameters:
        raise invalid("denoising_start", f"{task.pipeline} does not take this; give a strength")
    if "denoising_end" not in choose_task(before.request, before.interface).parameters:
        raise invalid(
            "denoising_start", "the pipeline of the phase before cannot hand latents over"
        )
    if before.config is not phase.config and not phase.interface.reads_latents_of(before.interface):
        problem = f"the VAE of {phase.config.name!r} is unlike that of {before.config.name!r}"
        raise invalid("denoising_start", f"{problem}; give a strength, to go on from the picture")
    if phase.starts_at <= (before.starts_at or 0):
        raise invalid("denoising_start", "must be later than that of the phase before")
    for name in ("upscale", "size", "width", "height", "strength", "keep_unmasked"):
        if getattr(request, name):
            raise invalid(name, "cannot be given with denoising_start, which goes on from latents")
    if INCOMING in (request.control_image or ()):
        raise invalid("control_image", "is needed with denoising_start, as latents are no picture")
    if before.request.keep_unmasked or "padding_mask_crop" in before.request.pipeline_args:
        raise invalid("denoising_start", "the phase before cannot paste a picture into latents")


def _for_sample(settings: Mapping[str, Any], sample: int) -> dict[str, Any]:
    def shifted(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **fields,
            **({"seed": fields["seed"] + sample} if fields.get("seed") is not None else {}),
        }

    alone = {name: value for name, value in settings.items() if name != "n"}
    return shifted(alone) | {"then": [shifted(phase) for phase in settings["then"]]}
