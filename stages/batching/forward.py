"""How one call of a module runs. Whatever varies from pass to pass has its place here."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from stages.batching.parallel import ParallelPasses
from stages.batching.parts import Inputs
from stages.checkpoint import DENOISER
from stages.cut.calls import Call, rows_of
from stages.features.lora_slots import Worn
from stages.features.parallel import tokens
from stages.features.projections import PROMPT
from stages.model.model import Model
from stages.runtime.stopwatch import Stopwatch
from stages.runtime.tensors import cloned


class Forwarder:
    """Calls one model's modules, on the thread that runs the model."""

    def __init__(self, model: Model) -> None:
        self.in_model = Stopwatch()
        self.parallel = ParallelPasses(model, self.in_model)
        self._model = model

    def __call__(
        self,
        first: Call,
        inputs: Inputs,
        calls: Sequence[Call] = (),
        worn: Sequence[Worn | None] = (),
    ) -> Any:
        """Run `inputs` in the state of `first`. They are its own, or those of `calls` joined.

        `worn` has each sample's LoRAs. Without it, every row has those of `first`. Only the real
        pass of some `calls` is shared with peers, and never a trial.
        """
        if (peers := self._model.peers) and calls and first.stage == DENOISER:
            alone = functools.partial(self._alone, first, calls=calls, worn=worn)
            return self.parallel.run(peers, inputs, calls, alone)
        return self._alone(first, inputs, calls, worn)

    def _alone(
        self, first: Call, inputs: Inputs, calls: Sequence[Call], worn: Sequence[Worn | None]
    ) -> Any:
        name, _, method = first.module.partition(".")
        function = getattr(self._model.interceptors.modules[name], method or "__call__")

        def attempt() -> Any:
            if first.stage == DENOISER:
                return self._denoise(function, first, inputs, calls, worn)
            return function(*inputs[0], **inputs[1])

        self._model.states.enter(first.state)
        try:
            with torch.inference_mode():
                output = self._model.making_room(attempt, repeatable=not first.is_stateful)
        finally:
            self._model.states.leave()
        # Inference mode saves a few percent, but pipelines could not write into its tensors.
        return cloned(output)

    def _denoise(
        self,
        module: Any,
        first: Call,
        inputs: Inputs,
        calls: Sequence[Call],
        worn: Sequence[Worn | None],
    ) -> Any:
        model, (args, kwargs) = self._model, inputs
        slots, projections = model.linears.slots, model.linears.projections
        stateful = first.is_stateful
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.in_model)

            # 1. Give each row its LoRAs.
            if worn or first.worn:
                slots.wear(worn or [first.worn], rows_of(inputs) or 1)
                stack.callback(slots.wear, ())

            # 2. Choose the attention backend.
            if model.attention:
                trial = None if stateful else lambda: module(*cloned(args), **cloned(kwargs))
                kind = first.structure, first.tokens.bit_length()
                model.attention.prepare(first.module, kind, trial)

            # 3. Replay a graph. It would fix adapters in place, and blocks not yet compiled.
            settled = not (model.compiler and model.compiler.busy) and not tokens.is_watching()
            adapted = slots.worn or first.state.adapters or first.state.image_prompts
            lasts = model.graphs and first.module not in model.controlnets.modules
            if model.graphs and settled and lasts and not (stateful or adapted):
                return model.graphs.run((first.module, first.state), module, inputs)

            # 4. Reuse projected prompts. A GPU would take as long to gather as to compute them.
            if model.device.type == "cpu":
                prompt = kwargs.get(PROMPT)
                projections.begin(prompt, [c.inputs[1].get(PROMPT) for c in calls] or [prompt])
                stack.callback(projections.end)

            # 5. Call the module. Inside are the step cache, and inside that the compiled blocks.
            # Offloaded weights come when they are looked up.
            return module(*args, **kwargs)
