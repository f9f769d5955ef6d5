"""The pipeline from a routine to object code, and its cache."""
