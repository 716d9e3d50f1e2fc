"""Predicts what pools will do, by running the real scheduler and scaler on simulated workers."""
