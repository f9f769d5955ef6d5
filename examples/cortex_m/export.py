"""Export an untrained digits CNN, and its data, for a target. The Makefile runs this."""

import sys
from pathlib import Path

import numpy as np

import gradsmith as gs
from gradsmith.script import I, R

try:
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}; pip install "gradsmith[demo]"') from None

BATCH_SIZE = 8


@I.ir_module
class Net:
    I.module_attrs({"param_num": 4, "state_num": 0})

    @R.function
    def backbone(
        pixels: R.Tensor(("batch", 1, 8, 8), "float32"),
        conv1: R.Tensor((8, 1, 3, 3), "float32"),
        conv2: R.Tensor((16, 8, 3, 3), "float32"),
        weight: R.Tensor((64, 10), "float32"),
        bias: R.Tensor((10,), "float32"),
    ):
        with R.dataflow():
            fine = R.nn.relu(R.nn.conv2d(pixels, conv1, padding=1))
            halved = R.nn.max_pool2d(fine, pool_size=2, strides=2)
            coarse = R.nn.relu(R.nn.conv2d(halved, conv2, padding=1))
            features = R.nn.max_pool2d(coarse, pool_size=2, strides=2)
            logits = R.matmul(R.reshape(features, (-1, 64)), weight) + bias
            R.output(logits)
        return logits


def main(folder: Path, target: str) -> None:
    trainer = gs.Trainer.create(Net, gs.loss.CrossEntropyLoss(), gs.optimizer.Adam(0.01))
    trainer.export_library(folder, target, name="digits", max_dims={"batch": BATCH_SIZE})
    # A record of 64 pixels and a label for each image.
    records = np.column_stack(load_digits(return_X_y=True)).astype(np.uint8)
    np.random.default_rng(0).permutation(records).tofile(folder / "images.bin")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
