"""Parameters that take the place of weights too large to load, while a model is traced.

The importer runs a model as well as tracing it, so they need values. All the matrices show one
pool of noise, which takes the memory of the largest.
"""

from collections.abc import Mapping

import numpy as np
import torch

from gradsmith.ir import Array

_MARK = "_gradsmith_array"  # on a storage, which every alias of a tensor shares
_NOISE_PERIOD = 100_003  # a prime, so that no two rows of a usual width are alike
_NOISE_SCALE = 0.02  # as transformers are initialized, so that deep ones stay finite


def stand_in_for(arrays: Mapping[torch.nn.Parameter, Array]) -> None:
    """Give each parameter float32 data that an import will replace with its array."""
    pool = np.zeros(max((x.size for x in arrays.values() if x.ndim > 1), default=0), np.float32)
    for parameter, array in arrays.items():
        data = pool[: array.size].reshape(array.shape) if array.ndim > 1 else array.astype("f4")
        parameter.data = torch.from_numpy(data)
        setattr(parameter.untyped_storage(), _MARK, array)


def fill_stand_ins(model: torch.nn.Module) -> None:
    """Put the noise in the pool, which takes no memory until the model has to run."""
    matrices = [x for x in model.parameters() if x.ndim > 1 and stood_for(x) is not None]
    if matrices:
        noise = np.random.default_rng(0).standard_normal(_NOISE_PERIOD, np.float32) * _NOISE_SCALE
        pool = max(matrices, key=torch.numel).detach().numpy().reshape(-1)
        for start in range(0, pool.size, _NOISE_PERIOD):
            pool[start : start + _NOISE_PERIOD] = noise[: pool.size - start]


def stood_for(tensor: torch.Tensor) -> Array | None:
    """The weight whose place `tensor` takes, if it is a stand-in."""
    is_dense = tensor.layout == torch.strided
    return getattr(tensor.untyped_storage(), _MARK, None) if is_dense else None
