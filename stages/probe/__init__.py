"""Small requests that find out what a model accepts, needs, and can safely do."""
