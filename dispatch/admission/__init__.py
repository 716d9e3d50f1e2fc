"""Which jobs are let in, how long they may wait, and how long they are likely to."""
