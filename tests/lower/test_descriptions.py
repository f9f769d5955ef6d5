from collections import Counter

import numpy as np
import torch

import gradsmith as gs

ROWS, WIDTH = 64, 256
PRODUCT = 2 * ROWS * WIDTH * WIDTH
EXPERTS = """
@I.ir_module
class Model:
    I.module_attrs({"param_num": 1, "state_num": 0})

    @R.function
    def backbone(x: R.Tensor((64, 256)), ends: R.Tensor((2,), "int64"), w: R.Tensor((2, 256, 256))):
        return R.grouped_matmul(x, R.permute_dims(w, (0, 2, 1)), ends)
"""


def products_by(profile, field):
    flops = Counter()
    for kernel in profile.kernels:
        flops[getattr(kernel, field)] += kernel.flops
    return {key: round(total / PRODUCT) for key, total in flops.items() if 2 * total > PRODUCT}


def test_a_backward_pass_before_another_forward_one_counts_as_backward():
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    profile = gs.jit(step).profile(torch.randn(ROWS, WIDTH))
    # Each time, the gradients of two weights and of the hidden layer.
    assert products_by(profile, "phase") == {"forward": 4, "backward": 6}


def test_the_gradient_of_transposed_experts_counts_for_their_product():
    model = gs.parse(EXPERTS)
    trainer = gs.Trainer.create(model, gs.loss.MSELoss(), gs.optimizer.SGD(0.01))
    trainer.zero_init_params()
    x = np.ones((ROWS, WIDTH), "float32")
    profile = trainer.profile([x, np.array([ROWS // 2, ROWS])], [x])
    assert products_by(profile, "kind") == {"grouped_matmul": 2}
