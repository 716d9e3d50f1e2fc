"""LoRAs that are on the model only while their own sample runs.

The pipeline's `load_lora_weights` reads plain LoRAs in every format, and has PEFT wrap the layers.
It is given a clone of the model, so the model itself is never changed, and loading needs no pause
in denoising. `stages.features.lycoris` reads the other kinds, and has wrappers of its own.

Plain LoRAs on a denoiser's linear layers are then taken out of their wrappers, for
`stages.features.lora_slots` to add. Any other wrappers, such as an encoder's or a DoRA's, are kept
aside, and `stages.model.model_state` puts them in their layers' places for one sample's calls.
"""

import contextlib
import copy
import functools
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from stages.checkpoint import DECODER, DENOISER, ENCODER, stage_of
from stages.checkpoint.lora_formats import is_lycoris, kinds_in
from stages.checkpoint.weight_files import tensors_in
from stages.errors import BadRequest, one_line
from stages.features import lycoris
from stages.features.clones import clone_of, is_meta
from stages.features.layer_names import find_layers
from stages.features.lora_slots import Factor, Factors, LoraSlots, Worn
from stages.recipe import Lora, Recipe, digest_of
from stages.runtime.faults import raise_if_grave
from stages.runtime.notices import Notices
from stages.runtime.private import children_of
from stages.runtime.process import BUILDING_MODULES

SMALLEST_BYTES = 2**16
"""A stack counts as at least this large, which also limits those with no layers on this stage."""
_FILE = "lora.safetensors"

_Updates = dict[tuple[str, str], list[lycoris.Update]]
"""These are by component and by the path of the layer."""


class _Place(NamedTuple):
    siblings: dict[str, Any]
    name: str
    wrapper: Any


@dataclass(eq=False)
class Stack:
    """Some LoRAs, loaded together."""

    key: str
    loras: tuple[Lora, ...]
    """Their scales are those of the first sample that had them."""
    places: dict[str, list[_Place]]
    """These are the wrappers, by their stage."""
    factors: Factors | None
    """They can take the place of all the denoiser's wrappers."""
    nbytes: int
    warnings: list[tuple[int, str]]
    """Each warning has the index of its LoRA, whose name may differ between requests."""
    scales: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """These are the scales that each stage's wrappers were last given."""

    @property
    def changes_prompts(self) -> bool:
        return ENCODER in self.places


class Adapted(NamedTuple):
    stack: Stack
    scales: tuple[float, ...]
    slots: LoraSlots | None
    """With None, the denoiser wears its wrappers too."""
    encoder_scales: tuple[float, ...] = ()

    @property
    def worn(self) -> Worn | None:
        return Worn(self.stack.factors, self.scales) if self.slots and self.stack.factors else None

    def wraps(self, stage: str) -> bool:
        return stage in self.stack.places and not (stage == DENOISER and self.slots)

    def put_on(self) -> None:
        for stage in filter(self.wraps, self.stack.places):
            scales = self.encoder_scales if stage == ENCODER else self.scales
            rescale, self.stack.scales[stage] = self.stack.scales.get(stage) != scales, scales
            for siblings, name, wrapper in self.stack.places[stage]:
                siblings[name] = wrapper
                for index, scale in enumerate(scales if rescale else ()):
                    wrapper.set_scale(_adapter_name(index), scale)
        if self.slots:
            self.slots.wear([self.worn])

    def take_off(self) -> None:
        for stage in filter(self.wraps, self.stack.places):
            for siblings, name, wrapper in self.stack.places[stage]:
                siblings[name] = wrapper.base_layer
        if self.slots:
            self.slots.wear(())


class Adapters:
    """Owns one model's loaded LoRA stacks. Any thread may use it.

    Over its size limit it evicts the least recently used stack, which is freed once no sample needs
    it.
    """

    def __init__(
        self, pipeline: Any, modules: Mapping[str, Any], max_bytes: int, device: torch.device
    ) -> None:
        names = sorted(modules) if hasattr(pipeline, "load_lora_weights") else []
        self.targets = tuple(name for name in names if stage_of(name) != DECODER)
        self.slots = LoraSlots()
        self._pipeline = pipeline
        self._max_bytes, self._device = max_bytes, device
        # Both are taken now, because later another sample's wrappers may be on the model.
        self._bare = {name: clone_of(modules[name]) for name in self.targets}
        self._layers = {name: dict(modules[name].named_modules()) for name in self.targets}
        self._recent: OrderedDict[str, Stack] = OrderedDict()
        self._alive: WeakValueDictionary[str, Stack] = WeakValueDictionary()
        self._filing = threading.Lock()

    @property
    def held(self) -> dict[str, int]:
        """Give the bytes of each cached stack, by `Recipe.adapters`."""
        with self._filing:
            return {key: stack.nbytes for key, stack in self._recent.items()}

    def choose(self, recipe: Recipe, arguments: Mapping[str, Any] = {}) -> Adapted | None:
        """`arguments` are those of the pipeline's call."""
        if not (key := recipe.adapters) or not self.has_weights:
            return None
        if not (stack := self._alive.get(key)):
            with BUILDING_MODULES:
                stack = self._alive[key] = self._alive.get(key) or self._load(key, recipe.loras)
        with self._filing:
            self._recent[key] = stack
            self._recent.move_to_end(key)
            while sum(kept.nbytes for kept in self._recent.values()) > self._max_bytes:
                self._recent.popitem(last=False)
        # Diffusers applies a `scale` among the attention's keywords only to wrappers.
        rescaled = any(isinstance(v, Mapping) and "scale" in v for v in arguments.values())
        slots = self.slots if stack.factors and not rescaled else None
        scales = tuple(lora.scale for lora in recipe.loras)
        own = (r.scale if r.encoder_scale is None else r.encoder_scale for r in recipe.loras)
        return Adapted(stack, scales, slots, tuple(own)) if stack.places else None

    @property
    def has_weights(self) -> bool:
        """Say whether any component that a LoRA can change is on this worker."""
        return not all(map(is_meta, self._bare.values()))

    def loaded(self, recipe: Recipe) -> Stack | None:
        """While the caller holds the result, the recipe's files are not needed."""
        return self._alive.get(recipe.adapters or "")

    def try_out(self, lora: Lora) -> list[str]:
        """Load the LoRA only to give its warnings. Raise `BadRequest` if it does not fit."""
        if not self.has_weights:
            return []
        with BUILDING_MODULES:
            return [text for _, text in self._load("", (lora,)).warnings]

    @torch.no_grad()
    def _load(self, key: str, loras: tuple[Lora, ...]) -> Stack:
        clones = {name: clone_of(module) for name, module in self._bare.items()}
        updates: _Updates = {}
        warnings: list[tuple[int, str]] = []
        for index, lora in enumerate(loras):
            try:
                with Notices() as notices, _copy_of(lora) as file:
                    if is_lycoris(tensors_in(file)):
                        left_out = self._read_updates(updates, lora, file, _adapter_name(index))
                    else:
                        left_out = self._load_into(clones, lora, file, _adapter_name(index))
                warnings += ((index, text) for text in (*left_out, *notices))
            except Exception as error:
                raise_if_grave(error)
                raise BadRequest("lora", f"{lora.name!r}: {one_line(error)}") from None

        wrappers: dict[tuple[str, str], Any] = {}
        size = sum(update.nbytes for own in updates.values() for update in own)
        for component, clone in clones.items():
            layers = self._layers[component]
            for path, wrapper in _wrappers(clone):
                if path not in layers:
                    problem = f"it needs {component}.{path}, a fused or doubly adapted layer"
                    raise BadRequest("lora", f"{problem}, which is not served")
                if wrapper.base_layer.weight.shape != self._bare_weight(component, path).shape:
                    raise BadRequest("lora", f"it changes the shape of {component}.{path}")
                wrapper.set_adapter([_adapter_name(index) for index in range(len(loras))])
                # PEFT puts the matrices beside the weight, which offloading keeps on the host.
                for name, part in wrapper.named_children():
                    if name != "base_layer" and wrapper.base_layer.weight.is_cpu:
                        part.to(self._device)
                own = wrapper.named_parameters()
                size += sum(w.nbytes for name, w in own if not name.startswith("base_layer"))
                wrapper.eval().base_layer = layers[path]
                wrappers[component, path] = wrapper
        for (component, path), own in updates.items():
            layer, inner = self._layers[component][path], wrappers.get((component, path))
            wrappers[component, path] = lycoris.UpdatedLayer(layer, inner, own)

        places: dict[str, list[_Place]] = {}
        for (component, path), wrapper in wrappers.items():
            parent, _, name = path.rpartition(".")
            place = _Place(children_of(self._layers[component][parent]), name, wrapper)
            places.setdefault(stage_of(component), []).append(place)
        factors = _factors([place.wrapper for place in places.get(DENOISER, ())], len(loras))
        return Stack(key, loras, places, factors, max(size, SMALLEST_BYTES), warnings)

    def _bare_weight(self, component: str, path: str) -> Any:
        """Only the model's thread may look up a weight of the model itself."""
        return self._bare[component].get_submodule(path).weight

    def _read_updates(self, updates: _Updates, lora: Lora, file: Path, adapter: str) -> list[str]:
        """Add those of one LyCORIS file, and say what was left out."""
        layers, unknown = lycoris.layers_in(load_file(file))
        try:
            shapes = {name: lycoris.shape_of(parts) for name, parts in layers.items()}
        except KeyError as error:
            raise ValueError(f"one of its layers lacks its {error.args[0]}") from None
        # A file's names mean the first denoiser among these.
        modules = {name: bare for name, bare in self._bare.items() if lora.target in (None, name)}
        found = find_layers(shapes, modules, self._pipeline)
        if not found:
            raise ValueError(f"its keys match no layer of {lora.target or 'this model'}")
        for name, parts in found.items():
            if not is_meta(self._bare[parts[0].component]):
                targets = [(self._bare_weight(c, path), rows) for c, path, rows in parts]
                made = lycoris.updates_of(adapter, layers[name], targets, self._device)
                for (component, path, _), update in zip(parts, made, strict=True):
                    updates.setdefault((component, path), []).append(update)
        told = []
        if not lora.target and (lost := sorted(layers.keys() - found.keys())):
            told.append(
                f"{len(lost)} of its layers, such as {lost[0][:100]}, match none of the model's"
            )
        if unknown:
            told.append(
                f"{len(unknown)} of its tensors, such as {min(unknown)[:100]}, are of another kind"
            )
        return [f"{text}, and were left out" for text in told]

    def _load_into(
        self, clones: Mapping[str, Any], lora: Lora, file: Path, adapter: str
    ) -> list[str]:
        """Load one LoRA into the clones. Say what was left out, as diffusers often does not."""
        pipeline = copy.copy(self._pipeline)
        given = dict(clones)
        if lora.target and stage_of(lora.target) == DENOISER:
            # A file's keys name the first denoiser, whichever denoiser they are meant for.
            given[next(n for n in clones if stage_of(n) == DENOISER)] = clones[lora.target]
        vars(pipeline).update(given)
        wanted = [clones[lora.target]] if lora.target else list(clones.values())
        addressed: list[Any] = []
        offered: set[str] = set()
        taken: set[str] = set()

        def load_part(load: Callable[..., None], keys: Any, *args: Any, **kwargs: Any) -> None:
            """The pipeline calls this for each component, with the keys in diffusers' own form."""
            clone = next(v for v in (*args, *kwargs.values()) if isinstance(v, torch.nn.Module))
            prefixes = tuple(f"{name}." for name, other in given.items() if other is clone)
            own = {key for key in keys if key.startswith(prefixes)}
            offered.update(keys)
            taken.update(own)
            if clone in wanted and own:
                addressed.append(clone)
                if not is_meta(clone):
                    load(keys, *args, **kwargs)

        for name in dir(type(pipeline)):
            if name.startswith("load_lora_into_"):
                vars(pipeline)[name] = functools.partial(load_part, getattr(pipeline, name))
        stored = tensors_in(file)
        if any(dtype.startswith("F8") for dtype, _ in stored.values()):
            _widen(file)
        pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=adapter)
        if not addressed or not all(is_meta(t) or _wears(t, adapter) for t in addressed):
            raise ValueError(f"its keys match no layer of {lora.target or 'this model'}")
        kinds = sorted(kinds_in(stored) - kinds_in(taken))
        parts = {key.partition(".")[0] for key in offered} - {k.partition(".")[0] for k in taken}
        missed = [f"its {kind} weights" for kind in kinds]
        missed += (f"its weights for {part[:100]}" for part in sorted(parts)[:5])
        return [f"{part} were left out, as diffusers cannot apply them here" for part in missed]


@contextlib.contextmanager
def _copy_of(lora: Lora) -> Iterator[Path]:
    """The file is copied, because the weights stay mapped from it and users overwrite their files.

    Diffusers would also mistake a file with its suffix in capitals for a pickle.
    """
    with tempfile.TemporaryDirectory() as folder:
        if digest_of(file := shutil.copyfile(lora.path, Path(folder, _FILE))) != lora.digest:
            raise ValueError("its file has changed since the job was accepted")
        yield file


def _factors(wrappers: list[Any], count: int) -> Factors | None:
    """Take the matrices of `count` LoRAs out, or give None unless all are plain and linear."""
    by_layer: dict[torch.nn.Linear, list[Factor]] = {}
    for wrapper in wrappers:
        layer = wrapper.base_layer
        if not isinstance(layer, torch.nn.Linear) or getattr(wrapper, "lora_variant", True):
            return None
        # A hook has captured the layer's `forward`, maybe from before it had its slots.
        if "forward" in vars(layer):
            return None
        for index in (index for index in range(count) if _adapter_name(index) in wrapper.lora_A):
            name = _adapter_name(index)
            down, up = wrapper.lora_A[name], wrapper.lora_B[name]
            if down.bias is not None or up.bias is not None:
                return None
            wrapper.set_scale(name, 1.0)
            factor = Factor(index, down.weight.detach(), up.weight.detach(), wrapper.scaling[name])
            by_layer.setdefault(layer, []).append(factor)
    return Factors(by_layer) if by_layer else None


def _widen(file: Path) -> None:
    """Rewrite the file's eight-bit floats as float32, because torch cannot compute with them."""
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    stored = load_file(file).items()
    wide = {k: t.float() if t.is_floating_point() and t.itemsize == 1 else t for k, t in stored}
    # It is written beside the file first, since the other tensors are still mapped from that.
    save_file(wide, wider := file.with_suffix(".wide"), metadata)
    wider.replace(file)


def _adapter_name(index: int) -> str:
    return f"adapter{index}"


def _wrappers(clone: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, m) for path, m in clone.named_modules() if "base_layer" in children_of(m))


def _wears(clone: torch.nn.Module, adapter: str) -> bool:
    return any(adapter in wrapper.r for _, wrapper in _wrappers(clone))
