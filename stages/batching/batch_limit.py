"""The most tokens in one pass, which running out of memory lowers for a while."""

FIRST_PATIENCE = 256
MOST_PATIENCE = 8192
"""A lowered limit is doubled after this many passes. The wait grows each time memory runs out."""


class BatchLimit:
    """A lowered limit rises again, as memory may have run out only at another process's peak."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        """This is the limit while there is enough memory. None means no limit."""
        self._lowered: int | None = None
        self._patience, self._passes = FIRST_PATIENCE // 2, 0

    @property
    def tokens(self) -> int | None:
        return min(filter(None, (self.most, self._lowered)), default=None)

    def lower(self, tokens: int) -> bool:
        """Lower the limit. Give False if it is that low already."""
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
