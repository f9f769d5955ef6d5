"""Finding loops, and making them fast."""
