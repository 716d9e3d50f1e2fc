"""A job's life, from the request to its stored end. It is the same behind a broker."""
