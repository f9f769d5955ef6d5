"""PyTorch models as backbones, by way of torch.export."""

from importlib.util import find_spec

from gradsmith.errors import UnsupportedError

if find_spec("torch") is None:
    raise UnsupportedError("from_torch needs PyTorch", hint='pip install "gradsmith[torch]"')

from gradsmith.frontends.torch.importer import from_torch

__all__ = ["from_torch"]
