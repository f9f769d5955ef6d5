"""DETR's loss matches boxes with SciPy, so it trains only with the backend for torch.compile."""

import copy

import pytest
import torch
import transformers as hf
from scipy.optimize import linear_sum_assignment

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from tests.frontends.torch.test_families import assert_trains_alike, training_step, without_dropout

pytestmark = [pytest.mark.families, pytest.mark.filterwarnings("ignore")]


def detr():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    backbone = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    config = hf.DetrConfig(backbone_config=backbone, d_model=8, num_queries=4, num_labels=3, **both)
    return hf.DetrForObjectDetection(without_dropout(config))


def scenes():
    boxes = [{"class_labels": torch.tensor([0, 2]), "boxes": torch.rand(2, 4) / 2} for _ in "ab"]
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": boxes}


def test_the_error_names_scipy_and_the_backend():
    with pytest.raises(UnsupportedError, match=r"(?s)loss_for_object_detection.*SciPy.*backend="):
        gs.from_torch(detr(), scenes(), {"pixel_values": {0: None}})
    with pytest.raises(UnsupportedError, match=r"(?s)SciPy.*backend="):
        gs.jit(lambda costs: linear_sum_assignment(costs))(torch.rand(3, 3))


def test_it_trains_with_the_backend():
    twin = copy.deepcopy(model := detr())
    step = training_step(torch.compile(twin, backend="gradsmith"))
    assert_trains_alike(model, step, twin.state_dict, [scenes(), scenes()])
