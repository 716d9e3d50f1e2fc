"""The process that runs a model: its device, its noise, its warnings and its tensors."""
