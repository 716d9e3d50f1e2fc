"""Loading a stock pipeline, and preparing it to be shared by many samples."""
