"""Settings that only a look at the model can show to be wrong."""

from dispatch.messages import JobId
from engine.config import Config
from engine.errors import JobError, StartError
from engine.request import Request
from engine.spec import specify
from stages.checkpoint import Checkpoint
from stages.errors import CheckpointError
from stages.findings import Interface
from stages.options import parse_dtype


def find_checkpoint(config: Config) -> Checkpoint:
    try:
        checkpoint = Checkpoint.find(
            config.named_model[1], config.revision, config.trust_remote_code
        )
    except CheckpointError as error:
        raise StartError(str(error)) from error
    if unknown := parse_dtype(config.dtype).keys() - {"", *checkpoint.components}:
        raise StartError(f"--dtype: the model has no component {min(unknown)!r}")
    return checkpoint


def check_defaults(config: Config, interface: Interface | None = None) -> None:
    """As far as that goes before the model is loaded, and fully once its interface is known."""
    try:
        request = Request.parse({"prompt": ""}, config.default).settled()
        if interface:
            specify(request, JobId("", ""), interface, config)
    except JobError as error:
        raise StartError(f"--default {error}") from None
