"""The primitives. Everything else is a composite of these."""
