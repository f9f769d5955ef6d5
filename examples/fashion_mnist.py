"""Train a multilayer perceptron on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research).

python examples/fashion_mnist.py [FOLDER] [--epochs 8]

The IDX files come from FOLDER, or else from Debian's dataset-fashion-mnist, or else are downloaded
once from their publisher.
"""

import argparse
import gzip
import http.client
import math
import os
import sys
import urllib.request
import zlib
from pathlib import Path

import numpy as np

import gradsmith as gs
from gradsmith.script import I, R

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fashion-mnist"
PUBLISHER = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


@I.ir_module
class MLP:
    I.module_attrs({"param_num": 6, "state_num": 0})

    @R.function
    def backbone(
        images: R.Tensor(("n", 28, 28), "uint8"),
        w1: R.Tensor((784, 256), "float32"),
        b1: R.Tensor((256,), "float32"),
        w2: R.Tensor((256, 128), "float32"),
        b2: R.Tensor((128,), "float32"),
        w3: R.Tensor((128, 10), "float32"),
        b3: R.Tensor((10,), "float32"),
    ):
        with R.dataflow():
            pixels = R.reshape(images, (-1, 784)).astype("float32") * (1 / 255)
            first = R.nn.relu(R.matmul(pixels, w1) + b1)
            second = R.nn.relu(R.matmul(first, w2) + b2)
            logits = R.matmul(second, w3) + b3
            R.output(logits)
        return logits


def parse_idx(data: bytes, source: object) -> np.ndarray:
    """The array of bytes in an IDX file, which may be gzipped."""
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data[:3] == b"\0\0\x08":
            shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
            return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, zlib.error):
        pass
    sys.exit(f"{source} is not a whole IDX file")


def download(name: str) -> None:
    url = f"{PUBLISHER}/{name}.gz"
    print(f"downloading {url} to {CACHE}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            data = response.read()
        parse_idx(data, url)  # so that an error page is never cached
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = CACHE / f"{name}.{os.getpid()}.part"
        partial.write_bytes(data)
        partial.replace(CACHE / f"{name}.gz")
    except (OSError, http.client.HTTPException) as error:
        sys.exit(f"cannot download {url}: {error}; name a folder that has the files")


def find(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


def load(folder: Path | None) -> list[np.ndarray]:
    """The training images and labels, and then the test images and labels."""
    if folder is None and all(find(DEBIAN, name) for name in FILES):
        folder = DEBIAN
    arrays = []
    for name in FILES:
        if folder is None and not find(CACHE, name):
            download(name)
        path = find(folder or CACHE, name) or sys.exit(f"{folder} has no {name} or {name}.gz")
        arrays.append(parse_idx(path.read_bytes(), path))
    return arrays


def train(model: gs.IRModule, description: str, epochs: int, lr: float) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="where the four IDX files are")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size) < 1:
        parser.error("--epochs and --batch-size must be at least 1")
    images, labels, test_images, test_labels = load(args.folder)

    steps = args.epochs * math.ceil(len(images) / args.batch_size)
    optimizer = gs.optimizer.AdamW(gs.schedule.cosine(lr, steps))
    loss = gs.loss.CrossEntropyLoss()
    trainer = gs.Trainer.create(model, loss, optimizer, precision=args.precision)
    trainer.fit(images, labels, epochs=args.epochs, batch_size=args.batch_size)
    print(f"test accuracy: {trainer.evaluate(test_images, test_labels)['accuracy']:.2%}")


if __name__ == "__main__":
    train(MLP, __doc__, epochs=8, lr=2e-3)
