"""Importers for models written elsewhere. Each loads its framework only when used."""
