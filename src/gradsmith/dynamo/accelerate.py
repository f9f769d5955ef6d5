"""Accelerate, on which transformers' Trainer runs, takes only the backends on a list of its own."""

from importlib import import_module

_NAME = "GRADSMITH"


def register_with_accelerate() -> None:
    """Let Accelerate take "gradsmith", as in `TrainingArguments(torch_compile_backend=...)`."""
    backends = import_module("accelerate.utils").DynamoBackend
    if _NAME not in backends.__members__:  # an enum has no public way to gain a member
        member = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        type.__setattr__(backends, _NAME, member)
        backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member
