"""Frozen weights in eight or four bits."""
