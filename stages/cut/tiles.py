"""Decoding a VAE's tiles together with the peers that the worker has been lent.

Every member runs the VAE's own loop over the tiles, and decodes only every nth of them. The leader
then runs the loop again with all the results at hand, and so it is the VAE that blends them.
"""

import contextlib
import copy
import functools
import itertools
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from stages.errors import one_line
from stages.features import tiling
from stages.features.parallel.peers import SLACK_SECONDS, Use
from stages.features.parallel.team import Team
from stages.model.interceptors import InterceptedCall
from stages.model.model import Model
from stages.model.portable import PortableState, with_threads
from stages.runtime.faults import poisons_device
from stages.runtime.randomness import global_states, restore_global_states
from stages.runtime.subclassing import forwards_replaced, stock_class
from stages.runtime.tensors import tensors

PATIENCE = 2
"""The leader, whose tiles are the largest, waits this many times as long as those took."""

Decoded = dict[int, tuple[torch.Tensor, Any]]
"""These are the input and the output of some calls of the VAE's decoder, by their numbers."""


class _Enough(BaseException):
    """Ends the loop before it blends."""


class _Chain:
    """A video's tile takes several calls. They are known by the cache that each hands on."""

    def __init__(self) -> None:
        self._caches: list[Any] = []

    def continues(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return any(value is cache for value in (*args, *kwargs.values()) for cache in self._caches)

    def note(self, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        values = *args, *kwargs.values(), *(output if isinstance(output, tuple) else ())
        self._caches = [value for value in values if isinstance(value, list | dict)]


@dataclass(frozen=True)
class Tiles:
    """What each member needs in order to decode its share."""

    component: str
    inputs: tuple[Any, dict[str, Any]]
    settings: dict[str, Any]
    state: PortableState
    with_cache: bool
    """The decoder returns a cache beside each piece of a video."""
    calls: int

    def perform(self, model: Model, team: Team) -> None:
        vae = model.interceptors.modules[self.component]
        with self.state.in_place(model), tiling.configured(vae, self.settings):
            team.send(0, self.share(model, team))

    def share(self, model: Model, team: Team) -> Decoded:
        """A peer may have far less to do than its leader, and so waits until that hangs up."""
        team.allow(math.inf)
        vae, inputs = model.interceptors.modules[self.component], copy.deepcopy(self.inputs)
        before = _chance(inputs, model.device)

        def is_own(tile: int) -> bool:
            return tile % team.size == team.rank

        decoded = _go_through(vae, inputs, is_own, self.with_cache, self.calls)[0]
        if not all(map(torch.equal, before, _chance(inputs, model.device))):
            raise ValueError("the VAE draws noise, which depends on the order of the tiles")
        return decoded


def decode_in_tiles(model: Model, call: InterceptedCall) -> Any:
    """Make the call of a VAE whose tiling is on. If the team fails, decode alone."""
    peers, vae = model.peers, call.owner
    if not (peers and (loan := peers.live_loan) and hasattr(vae, "decoder")):
        return call.proceed()
    began, states = time.perf_counter(), global_states(model.device)
    counts = {form: _count(vae, call.inputs, form) for form in (False, True)}
    calls, count = counts[with_cache := max(counts, key=counts.__getitem__)]
    problem = None
    if count > 1 and (helpers := tuple(peers.ask(model.id)[: count - 1])):
        state = PortableState.of(model, model.states.read(), 1 + len(helpers))._replace(
            loras=None, ip_adapters=()
        )
        component, settings = call.source.partition(".")[0], tiling.settings_of(vae)
        tiles = Tiles(component, call.inputs, settings, state, with_cache, calls)
        try:
            with peers.team(model.id, helpers, 0) as team, with_threads(state.threads):
                for rank in range(1, team.size):
                    team.send(rank, tiles)
                decoded = tiles.share(model, team)
                team.allow(PATIENCE * (time.perf_counter() - began) + SLACK_SECONDS)
                for rank in range(1, team.size):
                    decoded |= team.receive(rank)
            restore_global_states(states, model.device)
            output = _blend(call, decoded)
            loan.note(Use(team.size, helpers, time.perf_counter() - began, None))
            return output
        except Exception as error:
            if poisons_device(error):
                raise
            problem, decoded = one_line(error), {}
    restore_global_states(states, model.device)
    output = call.proceed()
    if problem:
        peers.fail(problem)
    return output


def _count(vae: Any, inputs: Any, with_cache: bool) -> tuple[int, int]:
    """Give the calls of the decoder and the tiles, as far as the loop gets without any result."""
    return _go_through(vae, copy.deepcopy(inputs), lambda _: False, with_cache, math.inf)[1:]


def _go_through(
    vae: Any, inputs: Any, is_own: Callable[[int], bool], with_cache: bool, most: float
) -> tuple[Decoded, int, int]:
    """Decode the tiles that are one's own. Any other tile's latents stand in for its pixels."""
    decoded: Decoded = {}
    calls, tiles, chain, decoding = 0, 0, _Chain(), False

    def answer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal calls, tiles, decoding
        tiles += not chain.continues(args, kwargs)
        latents = tensors((args, kwargs))[0]
        output: Any = (latents.clone(), {}) if with_cache else latents.clone()
        if is_own(tiles - 1):
            decoding = True
            output, decoding = forward(*args, **kwargs), False
            decoded[calls] = latents, (output[0], {}) if with_cache else output
        chain.note(args, kwargs, output)
        if (calls := calls + 1) >= most:
            raise _Enough
        return output

    try:
        with _answered_by(vae.decoder, answer), contextlib.suppress(_Enough):
            stock: Any = stock_class(type(vae))
            stock.decode(vae, *inputs[0], **inputs[1])
    except Exception:
        # The stand-ins cannot be blended. The leader decodes whatever was not reached.
        if decoding:
            raise
    return decoded, calls, tiles


def _blend(call: InterceptedCall, decoded: Decoded) -> Any:
    numbers, chain = itertools.count(), _Chain()

    def answer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (number := next(numbers)) not in decoded:
            if chain.continues(args, kwargs):
                raise ValueError("a tile was only begun, and its cache is on another worker")
            return forward(*args, **kwargs)
        latents, output = decoded.pop(number)
        if not latents.equal(tensors((args, kwargs))[0]):
            raise ValueError("a tile depends on the pixels of another")
        chain.note(args, kwargs, output)
        return output

    with _answered_by(call.owner.decoder, answer):
        return call.proceed()


def _answered_by(decoder: Any, answer: Callable[..., Any]) -> AbstractContextManager[None]:
    return forwards_replaced({decoder: functools.partial(answer, decoder.forward)})


def _chance(inputs: Any, device: torch.device) -> list[torch.Tensor]:
    given = (value for value in inputs[1].values() if isinstance(value, torch.Generator))
    return [*global_states(device), *(generator.get_state() for generator in given)]
