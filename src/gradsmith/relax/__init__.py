"""Relax's ways in, as adapters over the compiler."""
