"""Running the calls of many samples on one model, together where that is safe."""
