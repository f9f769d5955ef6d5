"""Train a classifier on the UCI handwritten digits that scikit-learn ships.

pip install "gradsmith[demo]" && python examples/digits.py
"""

import numpy as np

import gradsmith as gs
from gradsmith.script import I, R

try:
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}; pip install "gradsmith[demo]"') from None

EPOCHS, BATCH_SIZE = 20, 32


@I.ir_module
class Net:
    I.module_attrs({"param_num": 4, "state_num": 0})

    @R.function
    def backbone(
        pixels: R.Tensor(("n", 64), "float32"),
        w1: R.Tensor((64, 128), "float32"),
        b1: R.Tensor((128,), "float32"),
        w2: R.Tensor((128, 10), "float32"),
        b2: R.Tensor((10,), "float32"),
    ):
        with R.dataflow():
            hidden = R.nn.relu(R.matmul(pixels, w1) + b1)
            logits = R.matmul(hidden, w2) + b2
            R.output(logits)
        return logits


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels / 16
    held_out = np.arange(len(labels)) % 5 == 0

    steps = EPOCHS * np.count_nonzero(~held_out) // BATCH_SIZE
    optimizer = gs.optimizer.AdamW(gs.schedule.cosine(0.01, steps))
    trainer = gs.Trainer.create(Net, gs.loss.CrossEntropyLoss(label_smoothing=0.1), optimizer)
    trainer.fit(pixels[~held_out], labels[~held_out], epochs=EPOCHS, batch_size=BATCH_SIZE)

    accuracy = trainer.evaluate(pixels[held_out], labels[held_out])["accuracy"]
    print(f"accuracy on {np.count_nonzero(held_out)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
