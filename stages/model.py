"""A loaded model: the weights of some stages, and what all its samples share."""

from collections.abc import Collection

from stages.checkpoint import Checkpoint
from stages.loading import choose_device, load_pipeline
from stages.model_state import ModelStates
from stages.options import Options
from stages.prompt_cache import PromptCache
from stages.seams import Seams


class Model:
    def __init__(self, checkpoint: Checkpoint, stages: Collection[str], options: Options) -> None:
        self.stages = frozenset(stages)
        self.options = options
        self.device = choose_device(options.device)
        self.seams = Seams(load_pipeline(checkpoint, stages, self.device, options), self.device)
        self.states = ModelStates(self.seams.modules, self.device)
        self.prompt_cache = PromptCache(options.prompt_cache_bytes)

    @property
    def weights(self) -> dict[str, int]:
        """Bytes of parameters really in memory, by component."""
        sizes = {
            name: sum(weight.nbytes for weight in module.parameters() if not weight.is_meta)
            for name, module in sorted(self.seams.modules.items())
        }
        return {name: size for name, size in sizes.items() if size}
