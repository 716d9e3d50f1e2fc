"""From a request to its plan. Its inputs and adapters' files are read off the event loop."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from dispatch.admission.admission import Tenant
from dispatch.messages import JobId
from engine.errors import JobError, invalid
from engine.requests.adapters import OwnLora
from engine.requests.catalog import Catalog, ListedModel
from engine.requests.choices import choose_task, require_conditions
from engine.requests.inheritance import ADAPTERS, OF_THE_OUTPUT, phase_request
from engine.requests.phases import Phase, Plan, check_handover
from engine.requests.prompt_syntax import read_prompts, without_loras
from engine.requests.reader import InputReader, Inputs, Uploaded
from engine.requests.request import (
    PhaseRequest,
    Request,
    blaming_phase,
    inputs_in,
    phase_name,
    settings_of,
)
from engine.requests.spec import PASSED_ON, Found
from stages.recipe import Lora

T = TypeVar("T")

_picture_threads = ThreadPoolExecutor(2, "pictures")
"""There are few of these threads, because each may hold a decoded picture.

They are separate from the default ones, so that hashing a large LoRA does not delay pictures.
"""


async def on_picture_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(_picture_threads.submit(function, *args))


@dataclass(frozen=True)
class _Sender:
    """What a request may draw on besides its models."""

    tenant: Tenant | None
    own_loras: Collection[OwnLora]
    uploaded: Uploaded

    def lora_names(self, model: ListedModel) -> set[str]:
        return {own.name for own in self.own_loras if own.model == model.name}

    async def find_lora(self, model: ListedModel, name: str) -> Lora:
        own = next((o for o in self.own_loras if (o.model, o.name) == (model.name, name)), None)
        if not own:
            return await model.find_lora(name)
        if own.upload not in self.uploaded:
            raise invalid("lora", f"the file of {name!r} has gone")
        return Lora(name, Path(self.uploaded[own.upload]), own.sha256)


async def prepare_plan(
    request: Request,
    job: JobId,
    model: ListedModel,
    catalog: Catalog[ListedModel],
    uploaded: Uploaded,
    tenant: Tenant | None = None,
    own_loras: Collection[OwnLora] = (),
) -> Plan:
    """Check every phase. Without a `tenant`, as for a job that was admitted, no key limits it.

    If one of its models is replaced meanwhile, it is checked again with the new one.
    """
    while True:
        model = catalog.get(model.name) or model
        plan = await _plan(request, job, model, catalog, _Sender(tenant, own_loras, uploaded))
        if all(catalog.get(used.name) in (None, used) for used in plan.models):
            return plan


async def _plan(
    request: Request, job: JobId, model: ListedModel, catalog: Catalog[ListedModel], sender: _Sender
) -> Plan:
    reader, models = InputReader(model.config, sender.uploaded), [model]
    if not request.then:
        phase, warnings = await _gather(0, request, model, reader, sender)
        spec = phase.first_spec(job)
        warnings += spec.output_spec.warnings
        return Plan([spec], (), warnings, None, models, sender.uploaded)

    count = len(request.then) + 1
    shares = [(request.previews + number) // count for number in range(count)]
    own = {"then": None, "previews": shares[0], **dict.fromkeys(OF_THE_OUTPUT)}
    phase, warnings = await _gather(0, request.model_copy(update=own), model, reader, sender)
    chain = [phase]
    for number in range(1, count):
        with blaming_phase(number):
            asked, inherited = phase_request(request, number - 1)
            other = catalog.find(asked.model) if "model" not in inherited and asked.model else model
            asked, told = await _as_far_as_it_takes(asked, inherited, other, model, sender)
            models.append(other)
            of_the_job = {"priority": request.priority, "previews": shares[number]}
            phase, more = await _gather(
                number, asked.model_copy(update=of_the_job), other, reader, sender
            )
            check_handover(chain[-1], phase)
        warnings += (
            f"{phase_name(number)}: {text}" for text in told + more if text not in warnings
        )
        chain[-1:] = [replace(chain[-1], ends_at=phase.starts_at, is_last=False), phase]

    specs = [chain[0].first_spec(job)]
    for phase in chain[1:]:
        specs.append(phase.spec_after(specs[-1], job, 0, None))
    settings = settings_of(request.model_dump(exclude_defaults=True), model.name)
    carried = (
        settings if specs[-1].output_spec.settings and not model.config.no_png_settings else None
    )
    warnings += specs[-1].output_spec.warnings
    return Plan(specs, chain[1:], warnings, carried, models, sender.uploaded)


async def _gather(
    number: int, request: Request, model: ListedModel, reader: InputReader, sender: _Sender
) -> tuple[Phase, list[str]]:
    interface = model.interface
    assert interface
    wording = read_prompts(request)
    request = wording.request
    if sender.tenant:
        check_adapters(request, sender.tenant, sender.lora_names(model))
    require_conditions(request, task := choose_task(request, interface))
    loras = [await sender.find_lora(model, choice.name) for choice in request.lora or ()]
    embeddings = await model.find_embeddings(f"{request.prompt}\n{request.negative_prompt or ''}")
    inputs = Inputs()
    if task.keywords or request.ip_adapter_image:
        inputs = await on_picture_thread(reader.read, request)
    found = Found(loras, embeddings, wording.prompts, wording.original)
    warnings = ["previews: a sound has none"] * bool(request.previews and interface.sound_only)
    return Phase(
        number, request, interface, model.config, inputs, found
    ), wording.warnings + warnings


async def _as_far_as_it_takes(
    request: PhaseRequest,
    inherited: set[str],
    model: ListedModel,
    first: ListedModel,
    sender: _Sender,
) -> tuple[PhaseRequest, list[str]]:
    """Drop what the phase has inherited and its model cannot use. Warn of dropped adapters."""
    if sender.tenant:
        check_model(model, sender.tenant)
    interface = model.interface or model.require_ready()
    assert first.interface
    changes: dict[str, Any] = {}
    warnings = []
    for field, pictures in ADAPTERS.items() if model is not first else ():
        chosen = getattr(request, field) or [] if field in inherited else []
        if (
            in_prompt := field == "lora"
            and "prompt" in inherited
            and request.prompt_syntax == "a1111"
        ):
            chosen = [
                *chosen,
                *(read_prompts(request.model_copy(update={"lora": None})).request.lora or ()),
            ]
        if not (names := {choice.name for choice in chosen}):
            continue
        known = {
            *await model.adapter_names(field),
            *(sender.lora_names(model) if field == "lora" else ()),
        }
        if interface.layout != first.interface.layout or names - known:
            changes |= dict.fromkeys(inherited & {field, *pictures})
            changes |= {"prompt": without_loras(request.prompt or "")} if in_prompt else {}
            warnings.append(f"{field}: was not inherited, as it is not for {model.name!r}")
    task = choose_task(request.model_copy(update=changes), interface)
    changes |= dict.fromkeys(inherited.intersection(PASSED_ON) - task.parameters.keys())
    return request.model_copy(update=changes), warnings


def check_model(model: ListedModel, tenant: Tenant) -> None:
    if not tenant.may_use(model.name):
        raise JobError("forbidden", "model: this key may not use this model", "model")


def check_adapters(request: Request, tenant: Tenant, own_loras: Collection[str] = ()) -> None:
    """Check the names before they are looked up, so that a key cannot learn which ones exist."""
    for field in ADAPTERS:
        names = {choice.name for choice in getattr(request, field) or ()}
        names -= set(own_loras) if field == "lora" else set()
        if tenant.adapters is not None and names - tenant.adapters:
            raise JobError("forbidden", f"{field}: this key may not use this adapter", field)


def may_name_loras(fields: Mapping[str, Any]) -> bool:
    phases = fields, *fields.get("then", ())
    return any(phase.get("lora") or "<l" in (phase.get("prompt") or "") for phase in phases)


def picture_bytes(fields: Mapping[str, Any]) -> int:
    return sum(len(picture) for _, _, picture in inputs_in(fields) if isinstance(picture, str))
