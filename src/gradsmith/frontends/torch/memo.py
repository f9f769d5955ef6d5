"""Remembering what is known of a class, since a model has thousands of objects of a few."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

_T = TypeVar("_T")
_KEPT_TYPES = 4096


def once_for_each_type(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return lru_cache(_KEPT_TYPES)(function)
