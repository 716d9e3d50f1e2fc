"""Predicting what pools will do: the real scheduler and scaler, among simulated workers."""
