"""Locks, and the share of the machine that this process has."""
