"""The commands. Each parses its flags, builds a config and calls the engine."""
