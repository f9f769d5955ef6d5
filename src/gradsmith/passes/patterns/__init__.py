"""Recognising what a model spells out, where a fused op or a steadier form exists."""
