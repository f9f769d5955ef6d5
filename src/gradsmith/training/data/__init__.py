"""Users' data as batches of arrays."""
