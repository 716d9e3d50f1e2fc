"""The cut: one sample's way through the pipeline's own `__call__`.

Nothing is ported. Every stage calls the stock pipeline from its first line, in a greenlet, and the
calls that need weights are intercepted and answered here (see `stages.model.interceptors`). A run
skips what earlier stages did, does what its own stages do, and stops at the first call that belongs
to a later one:

                      encoding calls   denoiser calls       scheduler.step     vae.decode
    encoder           run, recorded    stop
    denoiser          replayed         handed to a batch    run, noted         stop
    from a cursor     replayed         zeros until step k   saved until step k
    decoder           replayed         zeros                saved              run

Between two steps, a pipeline's state is the last output of `scheduler.step`, the scheduler and the
generator. Those make a *cursor*. To continue from step k, the loop is fast-forwarded: the denoiser
answers zeros, `scheduler.step` answers the saved output, and at step k the scheduler and the
generator are put back. Only the pipeline's glue runs again, so its local variables come out as
they were. Decoding is a fast-forward to the last step, after which the stock tail runs.

The encoding calls are `encode_prompt` and its like, any other call of an encoder, and `vae.encode`.
`stages.cut.records` keeps their results. `stages.cut.resume_state` keeps the cursor, also for
several schedulers, a key-value cache and a guidance's momentum. A pipeline that keeps state between
steps anywhere else cannot be resumed this way, and `stages.probe.capabilities` finds that out.
"""

import functools
import re
import threading
import traceback
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from greenlet import GreenletExit, getcurrent, greenlet

from stages.checkpoint import DECODER, DENOISER, ENCODER
from stages.cut.calls import Call
from stages.cut.estimate import decode_one_frame
from stages.cut.long_videos import DeferredDecode, shorten_blanks
from stages.cut.prompts import Prompts
from stages.cut.records import CUT_SHORT, Recorder
from stages.cut.resume_state import ResumeState
from stages.cut.tiles import decode_in_tiles
from stages.errors import CannotSplit, one_line
from stages.features import tiling
from stages.media.inputs import BlankFrames
from stages.model import derived
from stages.model.interceptors import CallKind, InterceptedCall, call_handler
from stages.model.model import Model
from stages.options import DECODE_TOKENS
from stages.runtime.devices import with_second_try
from stages.runtime.notices import Notices
from stages.runtime.private import STEP_COUNT
from stages.runtime.randomness import Randomness
from stages.runtime.stacks import launch
from stages.work import Cursor, Work

UNSHARED = object()


class Run:
    """Owns one sample's copy of the pipeline, and the greenlet in which that copy is called.

    Only the thread that runs the model may use it. Call `resume` until `ended`, each time with the
    output of the call that waits in `call`.

    That call is normally a denoiser's. With `sharing` it can also be a text encoder's or the VAE's,
    so that those run in batches too. If the output is `UNSHARED`, the run makes the call itself.

    With `whole`, nothing is recorded or noted: the pipeline runs as it is, and only pauses before
    each denoiser call. That is right for any pipeline, as long as it has the model to itself.
    """

    def __init__(
        self,
        model: Model,
        work: Work,
        stages: Collection[str] | None = None,
        whole: bool = False,
        sharing: bool = False,
        cancelled: threading.Event | None = None,
    ) -> None:
        self.call: Call | None = None
        self.ended = False
        self.error: Exception | None = None
        self.result: Any = None
        """This is the pipeline's output, or the arguments of the call at which the run stopped."""
        self.tokens: int | None = None
        """This is the size of the first denoiser call, or None until the run reaches it."""
        self.pass_order: tuple[float, ...] = ()
        """Among the waiting runs, the one with the lowest value goes first."""
        self.resumed = 0
        """This counts the times that it has run on."""
        self.parallel = 1
        """This is the most workers that have shared one of its passes."""
        self.whole = whole
        self.cancelled = cancelled
        """Another thread sets this once nobody wants the result."""
        self.randomness = Randomness(work.seed, work.recipe.generator_device, model.device)
        self.notices = Notices(work.arguments)
        self._sharing = sharing and not whole
        self._model = model
        self._work = work
        self._stages = model.stages if stages is None else stages
        self._interceptors = model.interceptors_for(work.recipe)
        self._pipeline, self._stateful = self._interceptors.copy_for_sample()
        self._recorder = Recorder(model, self._interceptors, work, self._pipeline, self.randomness)
        self._finished = False
        self._tiled = False
        self._deferred: DeferredDecode | None = None
        if any(isinstance(value, BlankFrames) for value in work.arguments.values()):
            shorten_blanks(self._pipeline, model.device)
        recipe = work.recipe
        worded = recipe.prompts or recipe.embeddings
        self._prompts = Prompts(self._interceptors, recipe, self._recorder) if worded else None
        self._controlnets = model.controlnets.hold(recipe.controlnets)
        adapters = model.adapters.choose(recipe, work.arguments)
        self._state = model.states.for_new_sample(
            adapters, model.ip_adapters.choose(recipe.ip_adapters)
        )
        step_cache = self._state.cache
        self._resume_state = ResumeState(self._stateful, self.randomness, step_cache, model.device)
        self._greenlet = greenlet(self._main)

    @property
    def step(self) -> int:
        return self._resume_state.step

    @property
    def steps(self) -> int:
        """Give the number of steps that the pipeline plans to take."""
        if stated := vars(self._pipeline).get(STEP_COUNT):
            return int(stated)
        scheduler = self._stateful.get("scheduler")
        planned = getattr(scheduler, "timesteps", None)
        return 0 if planned is None else len(planned) - (getattr(scheduler, "begin_index", 0) or 0)

    @property
    def warnings(self) -> list[str]:
        adapted, loras = self._state.adapters, self._work.recipe.loras
        of_loras = adapted.stack.warnings if adapted else []
        told = [*self._recorder.warnings, *self.notices, *[tiling.WARNING] * self._tiled]
        told += (f"lora: {loras[index].name!r}: {text}" for index, text in of_loras)
        told += self._prompts.warnings if self._prompts else ()
        # The libraries also warn of these things, but in words that are meant for programmers.
        cut = bool(self._prompts) or any(text.startswith(CUT_SHORT) for text in told)
        said = r"Potential NSFW" + r"|was truncated|Token indices sequence length" * cut
        return [text for text in dict.fromkeys(told) if not re.search(said, text)]

    def resume(self, output: Any = None) -> None:
        """Run on to the next denoiser call or the end. An exception is raised in the pipeline."""
        self.resumed += 1
        self._greenlet.parent = getcurrent()
        self.randomness.borrow()
        self._model.states.enter(self._state)
        try:
            if isinstance(output, BaseException):
                self._greenlet.throw(output)
            elif self._greenlet:
                self._greenlet.switch(output)
            else:
                launch(self._greenlet)
        finally:
            self._state = self._model.states.leave()
        if self._greenlet.dead:
            self.ended, self.call, self._controlnets = True, None, []

    def close(self) -> None:
        """Unwind the pipeline's call, if it is still under way."""
        if not self.ended:
            self.resume(GreenletExit())

    def work(self, pinned: bool = False) -> Work:
        """Give the sample as of its last step, for another run to continue.

        With `pinned`, it must not be read until the device has done all that it was given so far.
        """
        cursor = self._resume_state.cursor(self._finished, pinned) or self._work.cursor
        return replace(self._work, records=tuple(self._recorder.records), cursor=cursor)

    def estimate(self) -> Cursor | None:
        """Give a cursor past every step, with the clean latents that the last step aimed at."""
        return self._resume_state.estimate()

    def _main(self) -> None:
        call_handler.set(self._answer)
        try:
            if self._work.cursor:
                self._resume_state.follow(self._work.cursor, self._model.pins_copies)
            with self.notices:
                arguments, generator = self._work.arguments, self.randomness.generator
                own = self._interceptors
                call = own.call_for_latents if self._work.recipe.gives_latents else own.call
                self.result = call(self._pipeline, arguments, generator)
                if self._deferred:
                    self._deferred.finish()
            self._finished = True
            if DECODER not in self._stages and not self.step:
                raise CannotSplit("it ends without a step of its scheduler")
        except Exception as error:
            # Its frames would keep their tensors in memory until the next garbage collection.
            traceback.clear_frames(error.__traceback__)
            self.error = error
            if isinstance(error, RuntimeError) and re.search(r"\bmeta\b", str(error), re.I):
                self.error = CannotSplit(f"it uses another stage's weights: {one_line(error)}")
        finally:
            # The greenlet's context would otherwise keep this run, and its tensors, alive.
            call_handler.set(InterceptedCall.proceed)
            self._deferred = None

    def _answer(self, intercepted: InterceptedCall) -> Any:
        if intercepted.kind is CallKind.TOKENIZE:
            noted = self._prompts and self._prompts.note_tokens(intercepted)
            return intercepted.proceed() if noted else self._recorder.tokenize(intercepted)
        encodes = intercepted.kind is CallKind.ENCODE
        if encodes and self._prompts and (weighted := self._prompts.weighted(intercepted)):
            intercepted, encodes = weighted, False
        if self._recorder.recording:
            joins = encodes and intercepted.source in self._model.interceptors.modules
            return self._share(intercepted) if joins else intercepted.proceed()
        match intercepted.kind:
            case CallKind.ENCODE if not self.whole:
                return self._recorder.answer(intercepted, ENCODER in self._stages)
            case CallKind.DENOISE:
                return self._denoise(intercepted)
            # Steps before the first denoiser call are a prior's, and part of encoding.
            case CallKind.STEP if self.tokens:
                return self._resume_state.take_step(intercepted, noting=not self.whole)
            case CallKind.PLAN:
                self._resume_state.begin_pass(intercepted.owner)
                if self._work.recipe.scheduler and "strength" not in self._interceptors.parameters:
                    return derived.plan_from_the_start(intercepted)
            case CallKind.DECODE if DECODER not in self._stages:
                if not self.step:
                    raise CannotSplit(f"it calls {intercepted.source} before denoising is over")
                self._finished = True
                self._stop(intercepted)
            case CallKind.DECODE if intercepted.source.endswith(".decode"):
                if self._work.preview:
                    return decode_one_frame(intercepted, "image" in self._work.arguments)
                if deferred := self._defer(intercepted):
                    return deferred.answer
                return self._within_memory(intercepted, lambda: self._decode(intercepted))
        return intercepted.proceed()

    def _defer(self, intercepted: InterceptedCall) -> DeferredDecode | None:
        """A video that is too large to share a pass is decoded in pieces."""

        def attempt(decode: Callable[[], Any]) -> Any:
            return self._within_memory(intercepted, lambda: self._alone(decode))

        is_large = self._work.in_pieces and (self.tokens or 0) > DECODE_TOKENS
        # Peers can help with the tiles of a VAE that always has them.
        if not is_large or self._deferred or getattr(intercepted.owner, "use_tiling", False):
            return None
        self._deferred = DeferredDecode.of(intercepted, self._pipeline, attempt)
        return self._deferred

    def _within_memory(self, intercepted: InterceptedCall, decode: Callable[[], Any]) -> Any:
        kills = self._work.memory_kills
        output, tiled = tiling.decode_within_memory(intercepted.owner, decode, kills)
        self._tiled |= tiled
        return output

    def _alone(self, compute: Callable[[], Any]) -> Any:
        attempt = functools.partial(self._model.making_room, compute)
        return with_second_try(self._model.device, attempt)

    def _decode(self, intercepted: InterceptedCall) -> Any:
        # Tiling is a setting of the shared VAE, so this run must not pause while it is on.
        if getattr(intercepted.owner, "use_tiling", False):
            return decode_in_tiles(self._model, intercepted)
        return self._share(intercepted, self.tokens) if self.tokens else intercepted.proceed()

    def _share(self, intercepted: InterceptedCall, tokens: int | None = None) -> Any:
        alone = functools.partial(self._alone, intercepted.proceed)
        if not self._sharing:
            return alone()
        # What concerns only the denoiser need not keep these calls from joining.
        states = self._model.states
        state = states.read()._replace(cache=states.initial.cache, image_prompts=None)
        self.call = Call(intercepted.source, intercepted.inputs, state)
        self.call.tokens = tokens or self.call.tokens
        assert self._greenlet.parent is not None
        output = self._greenlet.parent.switch()
        return alone() if output is UNSHARED else output

    def _denoise(self, intercepted: InterceptedCall) -> Any:
        call = Call(intercepted.source, intercepted.inputs, self._model.states.read())
        self.tokens = self.tokens or call.tokens
        self._resume_state.note_call(call)
        if self._resume_state.behind:
            return self._resume_state.blank_answer(call)
        self.call = call
        if DENOISER not in self._stages:
            if DECODER in self._stages and self._work.finished:
                raise CannotSplit(f"it calls {intercepted.source} again after decoding has begun")
            self._stop(intercepted)
        assert self._greenlet.parent is not None
        output = self._greenlet.parent.switch()
        if output is UNSHARED:
            return intercepted.proceed()
        self._resume_state.note_answer(call, output)
        return output

    def _stop(self, intercepted: InterceptedCall) -> None:
        self.result = intercepted.inputs
        raise GreenletExit
