"""Losses by name, for configuration files."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.training.loss.base import Loss

LossClass = TypeVar("LossClass", bound=type[Loss])
_classes: dict[str, type[Loss]] = {}


def register(loss_class: LossClass) -> LossClass:
    """Decorate a subclass of `Loss`, so that `build` knows it by its class's name."""
    if not isinstance(loss_class, type) or not issubclass(loss_class, Loss):
        raise InvalidTypeError(f"only a subclass of Loss can be registered, not {loss_class!r:.80}")
    name = loss_class.__name__
    # The same module may define it again, as a notebook does.
    if name in _classes and _classes[name].__module__ != loss_class.__module__:
        raise InvalidValueError(f"{_classes[name].__module__} already has a loss named {name}")
    _classes[name] = loss_class
    return loss_class


def build(config: Mapping[str, Any]) -> Loss:
    """The registered loss that `config["type"]` names, with the other entries as its options."""
    if not isinstance(config, Mapping):
        raise InvalidTypeError(f'expected a dict such as {{"type": "MSELoss"}}, not {config!r:.80}')
    options = dict(config)
    name = options.pop("type", None)
    if not isinstance(name, str) or name not in _classes:
        raise InvalidValueError(
            f'there is no loss of "type" {name!r:.80}',
            hint=f"there are {', '.join(sorted(_classes))}",
        )
    signature = inspect.signature(_classes[name])
    try:
        signature.bind(**options)
    except TypeError as error:
        raise InvalidTypeError(f"{name}({', '.join(signature.parameters)}): {error}") from None
    return _classes[name](**options)
