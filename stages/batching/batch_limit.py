"""The most tokens in one pass, which running out of memory lowers for a while."""

FIRST_PATIENCE = 256
MOST_PATIENCE = 8192
"""Passes until a lowered limit is doubled. Each time that memory runs out, it takes longer."""


class BatchLimit:
    """Memory may have run out only because a neighbour on the card was at its peak."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        """What pays, whatever the memory. None is no limit."""
        self._lowered: int | None = None
        self._patience, self._passes = FIRST_PATIENCE // 2, 0

    @property
    def tokens(self) -> int | None:
        return min(filter(None, (self.most, self._lowered)), default=None)

    def lower(self, tokens: int) -> bool:
        """False if it is that low already."""
        if self.tokens is not None and self.tokens <= tokens:
            return False
        self._lowered, self._passes = tokens, 0
        self._patience = min(2 * self._patience, MOST_PATIENCE)
        return True

    def note_pass(self) -> None:
        self._passes += 1
        if self._lowered and self._passes >= self._patience:
            self._lowered, self._passes = 2 * self._lowered, 0
            if self._lowered >= (self.most or 2**40):
                self._lowered = None
