"""The random number generators that one sample draws its noise from.

A pipeline is given a generator, but does not always pass it on: FLUX's scheduler draws from the
process's global generator. So the global generators are lent to one sample at a time. The sample
sees them as if it ran alone, just after `torch.manual_seed(seed)`.
"""

from typing import ClassVar

import torch

from stages.runtime.devices import runtime

State = torch.Tensor | tuple[torch.Tensor, ...]
"""The state of the sample's generator, followed by the global states if it drew from those."""


class Randomness:
    """Owns one sample's generator, and that sample's state of the global generators.

    Only the thread that runs the model may use it, because the global generators are shared.
    """

    _borrower: ClassVar["Randomness | None"] = None

    def __init__(self, seed: int, generator_device: str, device: torch.device) -> None:
        self.generator = torch.Generator(generator_device).manual_seed(seed)
        self._seed, self._device = seed, device
        self._first = self.generator.get_state()
        self._fresh: list[torch.Tensor] = []
        self._own: list[torch.Tensor] = []
        self._displaced: list[torch.Tensor] = []

    def borrow(self) -> None:
        """Lend the global generators to this sample, until the next `borrow` or `give_back`."""
        before = Randomness._borrower
        if before is self:
            return
        if before:
            before._own, self._displaced = before._read(), before._displaced
        else:
            self._displaced = self._read()
        Randomness._borrower = self
        if self._own:
            return self._write(self._own)
        torch.default_generator.manual_seed(self._seed)
        if self._device.type != "cpu":
            runtime(self._device).manual_seed(self._seed)
        self._fresh = self._read()

    @classmethod
    def give_back(cls) -> None:
        """Restore the global generators. Call this before code outside a sample draws from them."""
        if borrower := cls._borrower:
            borrower._own, cls._borrower = borrower._read(), None
            borrower._write(borrower._displaced)

    def state(self) -> State:
        """Call this, and `restore`, only while this sample has borrowed the global generators."""
        own, process = self.generator.get_state(), self._read()
        return own if all(map(torch.equal, process, self._fresh)) else (own, *process)

    def restore(self, state: State) -> None:
        own, *process = (part.cpu() for part in _parts(state))
        self.generator.set_state(own)
        # An encoder may have run on a CPU, and has then drawn nothing on this device.
        self._write([*process, *self._fresh[len(process) :]])

    def has_drawn(self, since: State | None = None) -> bool:
        then, now = _parts(self._first if since is None else since), _parts(self.state())
        return len(then) != len(now) or not all(map(torch.equal, then, now))

    def _read(self) -> list[torch.Tensor]:
        return global_states(self._device)

    def _write(self, states: list[torch.Tensor]) -> None:
        restore_global_states(states, self._device)


def global_states(device: torch.device) -> list[torch.Tensor]:
    states = [torch.default_generator.get_state()]
    if device.type != "cpu":
        states.append(runtime(device).get_rng_state(device))
    return states


def restore_global_states(states: list[torch.Tensor], device: torch.device) -> None:
    torch.default_generator.set_state(states[0])
    if device.type != "cpu":
        runtime(device).set_rng_state(states[1], device)


def _parts(state: State) -> tuple[torch.Tensor, ...]:
    return state if isinstance(state, tuple) else (state,)
