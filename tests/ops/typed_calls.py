"""`make lint` checks this file with mypy, which also fails on an `ignore` that is not needed."""

from typing import assert_type

import numpy as np

import gradsmith as gs
from gradsmith.ir import Expr


def accepted(x: Expr) -> None:
    assert_type(gs.op.nn.softmax(x, axis=-1), Expr)
    assert_type(gs.op.sum(x, axis=[0, 1], keepdims=True), Expr)
    gs.op.maximum(x1=np.ones(3), x2=0)
    gs.op.exp(x=1.0)
    gs.op.full([2], 1.5)
    gs.op.concat(gs.op.split(x, 2))
    gs.op.astype(gs.op.reshape(x, [-1]), np.float16)
    gs.op.nn.max_pool2d(x, pool_size=2)


def rejected(x: Expr) -> None:
    gs.op.nn.rellu(x)  # type: ignore[attr-defined]
    gs.op.nn.softmax(x, dim=1)  # type: ignore[call-arg]
    gs.op.nn.max_pool2d(x, stride=2)  # type: ignore[call-arg]
    gs.op.sum(x, keepdim=True)  # type: ignore[call-arg]
    gs.op.full([2], value=1)  # type: ignore[call-arg]
    gs.op.less(x)  # type: ignore[call-arg]
    gs.op.exp(x, x)  # type: ignore[call-arg]
