"""The ControlNets that requests can name, whose weights are loaded when they are first used.

Each has a module from the start, without weights, so that pipelines and peers can always refer to
it. On a denoiser, loading fills that module and evicting empties it.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import diffusers
import torch
from accelerate import init_empty_weights

from stages.checkpoint import hub
from stages.checkpoint.components import Component, FileChoice, Place, find_components
from stages.checkpoint.index import IndexEntry
from stages.errors import BadRequest, CheckpointError, one_line
from stages.features.clones import is_meta
from stages.features.layout import lay_out_for_processor
from stages.model.placing import Placer
from stages.options import Options
from stages.runtime.faults import raise_if_grave
from stages.runtime.private import buffers_of, parameters_of
from stages.runtime.process import BUILDING_MODULES


@dataclass(eq=False)
class Hold:
    """A ControlNet keeps its weights for as long as this lives."""

    nbytes: int


class ControlNets:
    """Owns one model's ControlNets. Any thread may use it.

    Over its size limit it evicts the least recently used, which is emptied once no sample needs it.
    """

    def __init__(
        self, options: Options, dtype: str, device: torch.device, placer: Placer | None
    ) -> None:
        """Without a `placer`, as on other stages, none is ever loaded."""
        self.by_name: dict[str, Any] = {}
        self._files: dict[str, Component] = {}
        self._dtype, self._device = getattr(torch, dtype), device
        self._max_bytes = options.controlnet_cache_bytes
        self._recent: dict[str, Hold] = {}
        self._alive: WeakValueDictionary[str, Hold] = WeakValueDictionary()
        self._filing = threading.Lock()
        choice = FileChoice(allow_pickle=options.allow_pickle, dtype=dtype)
        for name, source in options.controlnets:
            try:
                self._add(name, source, choice, placer)
            except (OSError, ValueError, KeyError, AttributeError) as error:
                advice = "give a diffusers folder or its hub id"
                problem = f"--controlnet {source}: {advice}: {one_line(error)}"
                raise CheckpointError(problem) from None

    @property
    def modules(self) -> dict[str, Any]:
        """Give them by their names among the model's modules."""
        return {f"controlnet_{number}": net for number, net in enumerate(self.by_name.values())}

    def hold(self, names: Iterable[str]) -> list[Hold]:
        """Load those that are not loaded, or raise `BadRequest`."""
        return [self._hold(name) for name in names if name in self._files]

    def hold_module(self, module: str) -> list[Hold]:
        pairs = zip(self.modules, self.by_name, strict=True)
        return self.hold(name for own, name in pairs if own == module)

    def _add(self, name: str, source: str, choice: FileChoice, placer: Placer | None) -> None:
        place = Place(Path(source))
        if not place.folder.exists() and hub.is_hub_id(source):
            snapshot = hub.Snapshot.of(source, first="config.json")
            place = Place(snapshot.folder, "", snapshot)
        config = diffusers.ControlNetModel.load_config(place.folder)
        cls = getattr(diffusers, config["_class_name"])
        with init_empty_weights():
            self.by_name[name] = torch.nn.Module.to(cls.from_config(config), self._dtype).eval()
        if not placer:
            return
        parts = {"controlnet": (IndexEntry("diffusers", cls.__name__, ""), place)}
        [files] = find_components(parts, choice).values()
        if placer.is_plain:
            self._files[name] = files
        else:
            # The offloader brings weights to the device when they are used, and takes them away.
            with placer.loading() as host:
                self.by_name[name] = self._read(name, files).to(host)

    def _read(self, name: str, files: Component) -> Any:
        cls = getattr(diffusers, type(self.by_name[name]).__name__)
        return cls.from_pretrained(files.folder, dtype=self._dtype, **files.file_options)

    def _hold(self, name: str) -> Hold:
        if not (hold := self._alive.get(name)):
            with BUILDING_MODULES:
                hold = self._alive[name] = self._alive.get(name) or self._load(name)
        self._note_use(name, hold)
        return hold

    def _note_use(self, name: str, hold: Hold) -> None:
        with self._filing:
            self._recent.pop(name, None)
            room = self._max_bytes - hold.nbytes
            while self._recent and sum(kept.nbytes for kept in self._recent.values()) > room:
                del self._recent[next(iter(self._recent))]
            self._recent[name] = hold

    def _load(self, name: str) -> Hold:
        net = self.by_name[name]
        self._note_use(name, hold := Hold(bytes_of_net(net)))
        for other in self._files.keys() - {name, *self._alive}:
            _empty(self.by_name[other])
        if not is_meta(net):
            return hold
        try:
            loaded = self._read(name, self._files[name]).to(self._device)
        except Exception as error:
            raise_if_grave(error)
            raise BadRequest(
                "controlnet", f"{name!r} cannot be loaded: {one_line(error)}"
            ) from None
        for layer, full in zip(net.modules(), loaded.modules(), strict=True):
            parameters_of(layer).update(parameters_of(full))
            buffers_of(layer).update(buffers_of(full))
        if self._device.type == "cpu" and self._dtype == torch.float32:
            lay_out_for_processor(net)
        return hold


def bytes_of_net(net: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in net.parameters())


def _empty(net: torch.nn.Module) -> None:
    for layer in () if is_meta(net) else net.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            parameters_of(layer)[name] = torch.nn.Parameter(weight.to("meta"), False)
