"""What can go wrong with a model."""


class CheckpointError(ValueError):
    """The model cannot be found or loaded. The message is one line, for the user."""


class CannotSplit(Exception):
    """The pipeline cannot be cut into stages, for the reason given. It can still run whole."""


class BadRequest(Exception):
    """A field of the request is wrong, in a way that only the loaded model can detect."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
