"""From a request to its plan. Its inputs and adapters' files are read off the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from dispatch.admission.admission import Tenant
from dispatch.messages import JobId
from engine.errors import JobError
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

T = TypeVar("T")

_picture_threads = ThreadPoolExecutor(2, "pictures")
"""There are few of these threads, because each may hold a decoded picture.

They are separate from the default ones, so that hashing a large LoRA does not delay pictures.
"""


async def on_picture_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(_picture_threads.submit(function, *args))


async def prepare_plan(
    request: Request,
    job: JobId,
    model: ListedModel,
    catalog: Catalog[ListedModel],
    uploaded: Uploaded,
    tenant: Tenant | None = None,
) -> Plan:
    """Check every phase. Without a `tenant`, as for a job that was admitted, no key limits it."""
    reader = InputReader(model.config, uploaded)
    if not request.then:
        phase, warnings = await _gather(0, request, model, reader, tenant)
        spec = phase.first_spec(job)
        return Plan([spec], (), [*warnings, *spec.output_spec.warnings])

    count = len(request.then) + 1
    shares = [(request.previews + number) // count for number in range(count)]
    own = {"then": None, "previews": shares[0], **dict.fromkeys(OF_THE_OUTPUT)}
    phase, warnings = await _gather(0, request.model_copy(update=own), model, reader, tenant)
    chain = [phase]
    for number in range(1, count):
        with blaming_phase(number):
            asked, inherited = phase_request(request, number - 1)
            other = catalog.find(asked.model) if "model" not in inherited and asked.model else model
            asked, told = await _as_far_as_it_takes(asked, inherited, other, model, tenant)
            of_the_job = {"priority": request.priority, "previews": shares[number]}
            phase, more = await _gather(
                number, asked.model_copy(update=of_the_job), other, reader, tenant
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
    return Plan(specs, chain[1:], [*warnings, *specs[-1].output_spec.warnings], carried)


async def _gather(
    number: int, request: Request, model: ListedModel, reader: InputReader, tenant: Tenant | None
) -> tuple[Phase, list[str]]:
    interface = model.interface
    assert interface
    wording = read_prompts(request)
    request = wording.request
    if tenant:
        check_adapters(request, tenant)
    require_conditions(request, task := choose_task(request, interface))
    loras = [await model.find_lora(choice.name) for choice in request.lora or ()]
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
    tenant: Tenant | None,
) -> tuple[PhaseRequest, list[str]]:
    """Drop what the phase has inherited and its model cannot use. Warn of dropped adapters."""
    if tenant:
        check_model(model, tenant)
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
        if interface.layout != first.interface.layout or names - set(
            await model.adapter_names(field)
        ):
            changes |= dict.fromkeys(inherited & {field, *pictures})
            changes |= {"prompt": without_loras(request.prompt or "")} if in_prompt else {}
            warnings.append(f"{field}: was not inherited, as it is not for {model.name!r}")
    task = choose_task(request.model_copy(update=changes), interface)
    changes |= dict.fromkeys(inherited.intersection(PASSED_ON) - task.parameters.keys())
    return request.model_copy(update=changes), warnings


def check_model(model: ListedModel, tenant: Tenant) -> None:
    if not tenant.may_use(model.name):
        raise JobError("forbidden", "model: this key may not use this model", "model")


def check_adapters(request: Request, tenant: Tenant) -> None:
    """Check the names before they are looked up, so that a key cannot learn which ones exist."""
    for field in ADAPTERS:
        names = {choice.name for choice in getattr(request, field) or ()}
        if tenant.adapters is not None and names - tenant.adapters:
            raise JobError("forbidden", f"{field}: this key may not use this adapter", field)


def picture_bytes(fields: Mapping[str, Any]) -> int:
    return sum(len(picture) for _, _, picture in inputs_in(fields) if isinstance(picture, str))
