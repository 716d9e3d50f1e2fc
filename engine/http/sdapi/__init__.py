"""AUTOMATIC1111's API, as a translation to the same jobs that every other route makes."""
