"""Scans as native loops."""
