"""The side that takes requests and stores jobs, and runs no model."""
