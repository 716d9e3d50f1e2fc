"""How much more a worker can take."""

from dataclasses import dataclass, field


@dataclass
class Slots:
    """One worker's capacity: a count of samples, and the tokens that are worth running at once."""

    total: int
    batch_tokens: int | None
    taken: dict[int, int | None] = field(default_factory=dict)
    """Tokens by attempt. None is a size not yet known, and 0 a sample that is about to leave."""

    def free(self, tokens: int | None) -> int:
        """How many samples of this size would fit. An empty worker takes one of any size."""
        unused = self.total - len(self.taken)
        budget = self.batch_tokens
        if budget is None:
            return unused
        sizes = [budget if size is None else size for size in self.taken.values()]
        fitting = (budget - sum(sizes)) // max(budget if tokens is None else tokens, 1)
        return min(unused, max(fitting, 0 if any(sizes) else 1))
