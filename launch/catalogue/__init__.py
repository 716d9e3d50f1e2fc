"""Running a file of prompts: reading it, naming its outputs, making them, and the manifest."""
