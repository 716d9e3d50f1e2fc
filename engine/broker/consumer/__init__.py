"""The side that runs the jobs in the broker's queues, and stores none."""
