"""Finding, downloading and reading a model's files. Only `converting` imports torch."""

from stages.checkpoint.checkpoint import DECODER, DENOISER, ENCODER, STAGES, Checkpoint, stage_of

__all__ = ["DECODER", "DENOISER", "ENCODER", "STAGES", "Checkpoint", "stage_of"]
