"""A loaded image classifier, which scores pictures as the pipeline of transformers does."""

from collections.abc import Mapping, Sequence

import torch
import transformers
from PIL import Image

from stages.errors import CheckpointError, one_line
from stages.moderation.policy import Classifier
from stages.runtime.faults import raise_if_grave
from stages.runtime.process import BUILDING_MODULES

Pixels = Mapping[str, torch.Tensor]


class Moderator:
    """Any thread may call `prepare`, and only the one that runs the models `scores`."""

    def __init__(self, classifier: Classifier, device: torch.device) -> None:
        self._device, how = device, {"local_files_only": True, "trust_remote_code": False}
        try:
            source = classifier.folder()
            self._processor = transformers.AutoImageProcessor.from_pretrained(source, **how)
            with BUILDING_MODULES:
                self._model = transformers.AutoModelForImageClassification.from_pretrained(
                    source, dtype=torch.float32, use_safetensors=not classifier.pickled, **how
                ).to(device)
            self.scores([self.prepare([Image.new("RGB", (64, 64))])])
        except Exception as error:
            raise_if_grave(error)
            raise CheckpointError(f"--moderator {classifier.source}: {one_line(error)}") from None

    def prepare(self, images: Sequence[Image.Image]) -> Pixels:
        return dict(self._processor([i.convert("RGB") for i in images], return_tensors="pt"))

    @torch.no_grad()
    def scores(self, parts: Sequence[Pixels]) -> list[list[float]]:
        """Score all these pictures in one pass. Each gets a number from 0 to 1 for each class."""
        batch = {key: torch.cat([part[key] for part in parts]).to(self._device) for key in parts[0]}
        logits, config = self._model(**batch).logits, self._model.config
        # No NaN is above a threshold, so every picture would pass.
        if not logits.isfinite().all():
            raise FloatingPointError("its scores are not numbers")
        apart = config.problem_type == "multi_label_classification" or config.num_labels == 1
        scores: list[list[float]] = (logits.sigmoid() if apart else logits.softmax(-1)).tolist()
        return scores
