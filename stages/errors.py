"""What can go wrong with a model."""


class CheckpointError(ValueError):
    """The model cannot be found or loaded. The message is one line, for the user."""


class CannotSplit(Exception):
    """The pipeline cannot be cut into stages, for the reason given. It can still run whole."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
