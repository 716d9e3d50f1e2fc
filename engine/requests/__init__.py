"""From the fields that a user sends to the arguments of a pipeline."""
