"""Optional changes to how a model computes. `stages.model.model` applies them in order."""
