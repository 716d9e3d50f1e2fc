"""Decides which jobs are admitted and how long they may wait, and estimates their wait."""
