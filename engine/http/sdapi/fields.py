"""The body of `txt2img` and `img2img`, and the request that it stands for."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from engine.errors import invalid
from engine.http.sdapi import samplers
from engine.http.v1.translation import Translation
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.request import Request
from stages.probe.results import Interface, Task

UPSCALER = "Lanczos"
MODEL, CLIP_SKIP = "sd_model_checkpoint", "CLIP_stop_at_last_layers"
_WITHOUT_EFFECT = {
    *("do_not_save_samples", "do_not_save_grid", "save_images", "include_init_images"),
    *("override_settings_restore_afterwards", "subseed", "script_args", "force_task_id"),
    # SillyTavern sends its own settings for the connection along.
    *("url", "auth"),
}
_NOT_SERVED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("styles", "script_name", "restore_faces", "tiling", "subseed_strength"), ()),
    **dict.fromkeys(("s_churn", "s_tmin", "s_tmax", "s_min_uncond"), ()),
    **dict.fromkeys(("firstphase_width", "firstphase_height"), ()),
    **dict.fromkeys(("seed_resize_from_w", "seed_resize_from_h"), (-1,)),
    **dict.fromkeys(("eta", "s_noise", "initial_noise_multiplier"), (1,)),
}
"""These get a warning, unless they are empty, zero or one of these values that change nothing."""


class Generation(BaseModel):
    """A field that is left out takes the model's default. Triptych's own fields work here too."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    prompt: str = ""
    negative_prompt: str = ""
    seed: int = Field(-1, description="-1 draws one")
    batch_size: int = Field(1, ge=1)
    n_iter: int = Field(1, ge=1)
    steps: int | None = None
    cfg_scale: float | None = None
    distilled_cfg_scale: float | None = Field(None, description="as in Forge")
    image_cfg_scale: float | None = None
    sampler_name: str = ""
    sampler_index: str = ""
    scheduler: str = Field("", description="the spacing of the sampler's steps")
    clip_skip: int | None = Field(None, description="1 is the last layer")
    denoising_strength: float = Field(0.75, ge=0, le=1)
    override_settings: dict[str, Any] = {}
    alwayson_scripts: dict[str, dict[str, Any]] = {}
    send_images: bool = True
    refiner_checkpoint: str = ""
    refiner_switch_at: float = Field(0.8, ge=0, le=1)

    enable_hr: bool = False
    hr_scale: float = 2
    hr_resize_x: int = 0
    hr_resize_y: int = 0
    hr_upscaler: str = UPSCALER
    hr_second_pass_steps: int = 0
    hr_checkpoint_name: str = ""
    hr_sampler_name: str = ""
    hr_scheduler: str = ""
    hr_prompt: str = ""
    hr_negative_prompt: str = ""

    init_images: list[str] = Field([], max_length=16)
    mask: str = ""
    resize_mode: int = Field(0, ge=0, le=3)
    mask_blur: float = Field(4, ge=0, le=256)
    inpainting_fill: int = 1
    inpainting_mask_invert: bool = False
    inpaint_full_res: bool = False
    inpaint_full_res_padding: int = Field(0, ge=0)


class Translator:
    """Makes one request of a `Generation`, and keeps the warnings and the client's names."""

    def __init__(
        self, sent: Generation, catalog: Catalog[ListedModel], options: dict[str, Any]
    ) -> None:
        """`options` are those that the client has set before."""
        self._sent, self._catalog = sent, catalog
        others = {k: v for k, v in (sent.model_extra or {}).items() if k not in _WITHOUT_EFFECT}
        unserved = [
            k for k, idle in _NOT_SERVED.items() if (v := others.pop(k, 0)) and v not in idle
        ]
        self.fields = Translation(others)
        self._warn(*(f"{name}: ignored, as this server has no such thing" for name in unserved))
        self._settings = options | sent.override_settings
        if "model" not in self.fields.fields:
            self.fields.set("model", self._settings.get(MODEL), MODEL)
        with self.fields.in_clients_words():
            self.model = catalog.named_in(self.fields.fields)

    def request(self, edits: bool) -> Request:
        sent, fields, interface = self._sent, self.fields, self.model.require_ready()
        task = interface.tasks.get("mask" if sent.mask else "image") if edits else None
        self._set_common(interface, task or interface.own)
        if edits:
            self._set_pictures(task or interface.own)
        self._set_controlnets()
        phases = [*self._refiner(), *(self._hires_fix() if sent.enable_hr and not edits else ())]
        fields.set("then", phases or None)
        defaults = {**self.model.config.default, "output_format": "png"}
        defaults |= {"num_frames": 1} if interface.video else {}
        request = fields.parse(defaults, self._catalog)
        if self._catalog.ends_in_a_video(request) or (request.num_frames or 1) > 1:
            raise invalid("num_frames", "must be 1, as these routes answer with pictures")
        return request.model_copy(update={"stream": False})

    def _warn(self, *warnings: str) -> None:
        self.fields.warnings += warnings

    def _offer(self, task: Task, field: str, value: Any, sent_as: str) -> None:
        """These clients send every field to every model."""
        if field in task.parameters:
            self.fields.set(field, value, sent_as)
        elif value is not None:
            self._warn(f"{sent_as}: ignored, as {task.pipeline} does not take this")

    def _set_common(self, interface: Interface, task: Task) -> None:
        sent, fields = self._sent, self.fields
        fields.fields.setdefault("prompt_syntax", "a1111")
        fields.set("prompt", sent.prompt)
        fields.set("seed", None if sent.seed == -1 else sent.seed)
        if "n" not in fields.fields:
            fields.set("n", sent.batch_size * sent.n_iter, "batch_size")
        self._offer(task, "negative_prompt", sent.negative_prompt or None, "negative_prompt")
        self._offer(task, "num_inference_steps", sent.steps, "steps")
        if sent.distilled_cfg_scale is not None and "true_cfg_scale" in task.parameters:
            self._offer(task, "guidance_scale", sent.distilled_cfg_scale, "distilled_cfg_scale")
            self._offer(task, "true_cfg_scale", sent.cfg_scale, "cfg_scale")
        else:
            self._offer(task, "guidance_scale", sent.cfg_scale, "cfg_scale")
        sampler = sent.sampler_name or sent.sampler_index
        chosen = samplers.choose(sampler, sent.scheduler, interface, self._warn)
        fields.set("scheduler", chosen, "sampler_name")

        layer = self._settings.get(CLIP_SKIP) or sent.clip_skip or 1
        if not isinstance(layer, int | float):
            raise invalid(CLIP_SKIP, "must be a number")
        # With two encoders, AUTOMATIC1111 always takes the last layer but one, as diffusers does.
        if layer > 1 and "prompt_2" not in task.parameters:
            self._offer(task, "clip_skip", layer - 1, CLIP_SKIP)
        for name, value in list(sent.override_settings.items())[:20]:
            if name not in (MODEL, CLIP_SKIP) and value and value not in ("Automatic", "None"):
                self._warn(f"override_settings.{name[:100]}: ignored, as there is no such setting")

    def _set_pictures(self, task: Task) -> None:
        sent, fields = self._sent, self.fields
        if not sent.init_images:
            raise invalid("init_images", "field required")
        fields.set("image", sent.init_images, "init_images")
        if "strength" in task.parameters:
            fields.set("strength", sent.denoising_strength, "denoising_strength")
            fields.fields |= _enough_steps(sent.steps, sent.denoising_strength)
        arguments: dict[str, Any] = {}
        if sent.image_cfg_scale is not None and "image_guidance_scale" in task.parameters:
            arguments["image_guidance_scale"] = sent.image_cfg_scale
        if sent.resize_mode > 1:
            self._warn("resize_mode: the picture was stretched, as this server has only 0 and 1")
        if sent.mask:
            fields.set("mask_image", sent.mask, "mask")
            fields.set("keep_unmasked", True, "mask")
            if sent.inpainting_fill != 1:
                self._warn("inpainting_fill: the masked part starts from the original, which is 1")
            if sent.inpaint_full_res and "padding_mask_crop" in task.parameters:
                arguments["padding_mask_crop"] = sent.inpaint_full_res_padding
            elif sent.inpaint_full_res:
                self._warn(f"inpaint_full_res: ignored, as {task.pipeline} does not take this")
        fields.fields["pipeline_args"] = arguments | fields.fields.get("pipeline_args", {})

    def _set_controlnets(self) -> None:
        units: list[dict[str, Any]] = []
        for name, script in list(self._sent.alwayson_scripts.items())[:20]:
            arguments = script.get("args") if isinstance(script.get("args"), list) else []
            if name.lower() == "controlnet":
                units = [
                    u for u in arguments or () if isinstance(u, dict) and u.get("enabled", True)
                ]
            elif arguments and arguments[0] is not False:
                self._warn(f"alwayson_scripts.{name[:100]}: ignored, as there is no such script")
        if not units:
            return
        name = "alwayson_scripts.controlnet"
        if any(str(unit.get("module") or "none").lower() != "none" for unit in units):
            raise invalid(name, 'the module must be "none"; send the picture already prepared')
        if any(
            unit.get("mask") or unit.get("control_mode") not in (None, 0, "Balanced")
            for unit in units
        ):
            self._warn(f"{name}: its mask and its control_mode were ignored")
        chosen = [{"name": unit.get("model"), "scale": unit.get("weight")} for unit in units]
        self.fields.set("controlnet", chosen, name)
        self.fields.set(
            "control_image", [u.get("image") or u.get("input_image") for u in units], name
        )
        for end, usual in (("start", 0), ("end", 1)):
            shares = [unit.get(f"guidance_{end}", usual) for unit in units]
            if any(share != usual for share in shares):
                arguments = self.fields.fields.setdefault("pipeline_args", {})
                arguments[f"control_guidance_{end}"] = shares if len(shares) > 1 else shares[0]

    def _refiner(self) -> list[dict[str, Any]]:
        sent = self._sent
        if sent.refiner_checkpoint in ("", "None") or sent.refiner_switch_at == 1:
            return []
        self.fields.rename("then[0].model", "refiner_checkpoint")
        self.fields.rename("then[0].denoising_start", "refiner_switch_at")
        return [{"model": sent.refiner_checkpoint, "denoising_start": sent.refiner_switch_at}]

    def _hires_fix(self) -> list[dict[str, Any]]:
        sent, number = self._sent, len(self._refiner())
        if sent.hr_upscaler not in (UPSCALER, "None"):
            self._warn(f"hr_upscaler: the picture was enlarged with {UPSCALER}, the only one here")
        sized = sent.hr_resize_x or sent.hr_resize_y
        given = {
            "model": ("hr_checkpoint_name", _unless_the_same(sent.hr_checkpoint_name)),
            "prompt": ("hr_prompt", sent.hr_prompt),
            "negative_prompt": ("hr_negative_prompt", sent.hr_negative_prompt),
            "num_inference_steps": ("hr_second_pass_steps", sent.hr_second_pass_steps),
            "upscale": ("hr_scale", not sized and sent.hr_scale),
            "width": ("hr_resize_x", sent.hr_resize_x),
            "height": ("hr_resize_y", sent.hr_resize_y),
        }
        phase: dict[str, Any] = {field: value for field, (_, value) in given.items() if value}
        names = {field: name for field, (name, _) in given.items()}
        for field, name in (names | {"strength": "denoising_strength"}).items():
            self.fields.rename(f"then[{number}].{field}", name)
        sampler, spacing = map(_unless_the_same, (sent.hr_sampler_name, sent.hr_scheduler))
        if sampler or spacing:
            first = sent.sampler_name or sent.sampler_index
            with self.fields.in_clients_words():
                interface = self._catalog.find(phase.get("model", self.model.name)).require_ready()
            spacing = spacing or sent.scheduler
            phase["scheduler"] = samplers.choose(sampler or first, spacing, interface, self._warn)
        steps = _enough_steps(sent.hr_second_pass_steps or sent.steps, sent.denoising_strength)
        return [phase | steps | {"strength": sent.denoising_strength}]


def _unless_the_same(name: str) -> str:
    return "" if name.startswith("Use same") else name


def _enough_steps(steps: int | None, strength: float) -> dict[str, int]:
    """AUTOMATIC1111 takes a step at any strength, where diffusers may round down to none."""
    is_too_few = steps and steps > 0 and 0.001 <= strength < 1 / steps
    return {"num_inference_steps": math.floor(1 / strength) + 1} if is_too_few else {}
