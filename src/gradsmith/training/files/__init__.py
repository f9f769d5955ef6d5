"""Checkpoints, modules and exported libraries on disk."""
