"""Signs that a model is making progress, which another thread can read."""

from collections.abc import Callable, Iterable

import torch

from stages.runtime.private import compile_lock, forward_hooks_of


class ProgressCounter:
    """Counts the blocks that have run, so that a long step does not look like a hang.

    The model's thread writes the count, and any thread may read it.
    """

    def __init__(self) -> None:
        self.count = 0
        self.between_blocks: Callable[[], None] | None = None
        """This is called after each block. It may raise in order to end the forward pass."""

    def beat(self) -> None:
        self.count += 1

    def listen(self, modules: Iterable[torch.nn.Module]) -> None:
        for module in modules:
            if isinstance(module, torch.nn.ModuleList):
                for block in module.children():
                    # Models can have modules in common.
                    if self._after_block not in forward_hooks_of(block).values():
                        block.register_forward_hook(self._after_block)
            else:
                self.listen(module.children())

    def _after_block(self, *_: object) -> None:
        # A compiled graph would be specialised on the count, and compiled again at every step.
        if not torch.compiler.is_compiling():
            self.count += 1
            if check := self.between_blocks:
                check()


def is_compiling() -> bool:
    """Say whether another thread is within `torch.compile`'s compiler.

    Its stack would tell too, but reading that while its greenlets switch can crash the process.
    """
    if (lock := compile_lock()) is None:
        return False
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free
