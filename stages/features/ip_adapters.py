"""IP-Adapters that are on the denoiser only while their own sample runs.

The pipeline's `load_ip_adapter` is given a clone of the denoiser, in which it replaces attention
processors and adds a projection of the picture. What it changed there is noted, and
`stages.model.model_state` makes the same changes to the denoiser itself for one sample's calls.
"""

import copy
import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import transformers

from stages.checkpoint import DENOISER, stage_of
from stages.errors import BadRequest, one_line
from stages.features.clones import clone_of, is_meta
from stages.options import IpAdapterSource, Options
from stages.runtime.faults import raise_if_grave
from stages.runtime.private import CONFIG, children_of
from stages.runtime.process import BUILDING_MODULES

KEPT_SETS = 4
"""So many of the sets of IP-Adapters that were used last stay loaded."""
_ABSENT = object()


class _Change(NamedTuple):
    table: dict[str, Any]
    name: str
    own: Any
    adapted: Any


@dataclass(eq=False)
class IpStack:
    """Some IP-Adapters, loaded together."""

    names: tuple[str, ...]
    pipeline: Any
    """Its denoiser is the clone, which has the same processors as `changes`."""
    changes: list[_Change]
    replaced: dict[Any, Any]
    """This gives the denoiser's own processor for each of the adapters' processors."""
    scales: tuple[float, ...] = ()


class ImagePrompts(NamedTuple):
    stack: IpStack
    scales: tuple[float, ...]

    def put_on(self) -> None:
        stack, scales = self
        if stack.scales != scales:
            stack.pipeline.set_ip_adapter_scale(scales[0] if len(scales) == 1 else list(scales))
            stack.scales = scales
        for table, name, _, adapted in stack.changes:
            _set(table, name, adapted)

    def take_off(self) -> None:
        for table, name, own, _ in self.stack.changes:
            _set(table, name, own)


class IpAdapters:
    """Owns one model's loaded IP-Adapters and their image encoders. Any thread may use it."""

    def __init__(
        self,
        pipeline: Any,
        modules: Mapping[str, Any],
        options: Options,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._sources = {source.name: source for source in options.ip_adapters}
        self._pipeline, self._device, self._dtype = pipeline, device, dtype
        self._allow_pickle = options.allow_pickle
        # Both are taken now, because later another sample's adapters may be on the model.
        denoisers = {n: m for n, m in modules.items() if self._sources and stage_of(n) == DENOISER}
        self._bare = {name: clone_of(module) for name, module in denoisers.items()}
        self._layers = {name: dict(module.named_modules()) for name, module in denoisers.items()}
        self._recent: dict[tuple[str, ...], IpStack] = {}
        self._alive: WeakValueDictionary[tuple[str, ...], IpStack] = WeakValueDictionary()
        self._filing = threading.Lock()
        self._image_encoders = functools.cache(self._load_image_encoder)

    def choose(self, chosen: tuple[tuple[str, float], ...]) -> ImagePrompts | None:
        if not chosen:
            return None
        names, scales = zip(*chosen, strict=True)
        if not (stack := self._alive.get(names)):
            with BUILDING_MODULES:
                stack = self._alive[names] = self._alive.get(names) or self._load(names)
        with self._filing:
            others = [pair for pair in self._recent.items() if pair[0] != names]
            self._recent = dict([*others, (names, stack)][-KEPT_SETS:])
        return ImagePrompts(stack, scales)

    def components(self, name: str) -> dict[str, Any]:
        """Give the components with which a pipeline encodes this adapter's pictures."""
        if not (source := self._sources[name].image_encoder):
            return {}
        try:
            with BUILDING_MODULES:
                return self._image_encoders(source)
        except Exception as error:
            raise_if_grave(error)
            problem = f"the image encoder of {name!r} cannot be loaded: {one_line(error)}"
            raise BadRequest("ip_adapter", problem) from None

    def _load_image_encoder(self, source: str) -> dict[str, Any]:
        how = {"dtype": self._dtype, "use_safetensors": None if self._allow_pickle else True}
        if "siglip" in transformers.AutoConfig.from_pretrained(source).model_type:
            encoder = transformers.SiglipVisionModel.from_pretrained(source, **how)
            processor = transformers.SiglipImageProcessor.from_pretrained(source)
        else:
            encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(source, **how)
            side = encoder.config.image_size
            processor = self._pipeline.feature_extractor or transformers.CLIPImageProcessor(
                size=side, crop_size=side
            )
        return {"image_encoder": encoder.to(self._device), "feature_extractor": processor}

    @torch.no_grad()
    def _load(self, names: tuple[str, ...]) -> IpStack:
        pipeline, clones = copy.copy(self._pipeline), {}
        for name, bare in self._bare.items():
            clone = clones[name] = clone_of(bare)
            # Diffusers writes into the config, and would move the weights that the clone shares.
            vars(clone).update({CONFIG: copy.copy(vars(bare)[CONFIG]), "to": lambda **_: None})
        # With any value in their place, diffusers does not look for an image encoder of its own.
        unused = dict.fromkeys(("image_encoder", "feature_extractor"), _ABSENT)
        vars(pipeline).update(clones, **unused, load_lora_weights=_refuse_face_id)
        trees = {name: dict(clone.named_modules()) for name, clone in clones.items()}
        try:
            _load_into(pipeline, [self._sources[name] for name in names])
        except Exception as error:
            raise_if_grave(error)
            problem = f"{', '.join(map(repr, names))} does not suit this model: {one_line(error)}"
            raise BadRequest("ip_adapter", problem) from None

        changes, replaced = [], dict[Any, Any]()
        for component, clone in clones.items():
            bare = self._bare[component]
            place = torch.device("meta") if is_meta(bare) else self._device
            for path, layer in self._layers[component].items():
                before, tree = bare.get_submodule(path), trees[component]
                for name, part in children_of(tree[path]).items():
                    if part is tree.get(inner := f"{path}.{name}".lstrip(".")):
                        continue
                    part.to(place, self._dtype).eval()
                    own = self._layers[component].get(inner, _ABSENT)
                    changes.append(_Change(children_of(layer), name, own, part))
                    changes.append(
                        _Change(vars(layer), name, vars(before).get(name, _ABSENT), _ABSENT)
                    )
                    replaced |= {part: before.processor} if name == "processor" else {}
            configs = vars(bare)[CONFIG], vars(clone)[CONFIG]
            changes.append(_Change(vars(self._layers[component][""]), CONFIG, *configs))
        return IpStack(names, pipeline, changes, replaced)


def _load_into(pipeline: Any, sources: list[IpAdapterSource]) -> None:
    """Some pipelines take only one adapter, and no list."""
    files = [Path(source.path) for source in sources]
    columns = [str(f.parent) for f in files], [f.name for f in files], [""] * len(files)
    folders, names, subfolders = (c[0] if len(files) == 1 else c for c in columns)
    pipeline.load_ip_adapter(folders, weight_name=names, subfolder=subfolders)


def _refuse_face_id(*_: Any, **__: Any) -> None:
    raise ValueError("a FaceID adapter needs a face's embedding, and takes no picture")


def _set(table: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value
