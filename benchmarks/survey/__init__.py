"""Takes every miniature in diffusers' own tests through the stages, and compares it with stock."""
