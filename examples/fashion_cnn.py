"""Train a convolutional network with batch norm and dropout on Fashion-MNIST.

python examples/fashion_cnn.py [FOLDER] [--epochs 8]

It finds its data and trains as fashion_mnist.py does.
"""

from fashion_mnist import train

from gradsmith.script import I, R


@I.ir_module
class CNN:
    I.module_attrs({"param_num": 10, "state_num": 4})

    @R.function
    def backbone(
        images: R.Tensor(("n", 28, 28), "uint8"),
        kernel1: R.Tensor((32, 1, 3, 3), "float32"),
        gamma1: R.Tensor((32,), "float32"),
        beta1: R.Tensor((32,), "float32"),
        kernel2: R.Tensor((64, 32, 3, 3), "float32"),
        gamma2: R.Tensor((64,), "float32"),
        beta2: R.Tensor((64,), "float32"),
        w1: R.Tensor((3136, 128), "float32"),
        b1: R.Tensor((128,), "float32"),
        w2: R.Tensor((128, 10), "float32"),
        b2: R.Tensor((10,), "float32"),
        mean1: R.Tensor((32,), "float32"),
        variance1: R.Tensor((32,), "float32"),
        mean2: R.Tensor((64,), "float32"),
        variance2: R.Tensor((64,), "float32"),
    ):
        with R.dataflow():
            x = R.reshape(images, (-1, 1, 28, 28)).astype("float32") * (1 / 255)

            x = R.nn.conv2d(x, kernel1, padding=1)
            x, mean1, variance1 = R.nn.batch_norm(x, gamma1, beta1, mean1, variance1, axis=1)
            x = R.nn.max_pool2d(R.nn.relu(x), pool_size=2, strides=2)

            x = R.nn.conv2d(x, kernel2, padding=1)
            x, mean2, variance2 = R.nn.batch_norm(x, gamma2, beta2, mean2, variance2, axis=1)
            x = R.nn.max_pool2d(R.nn.relu(x), pool_size=2, strides=2)

            x = R.nn.relu(R.matmul(R.reshape(x, (-1, 3136)), w1) + b1)
            logits = R.matmul(R.nn.dropout(x, 0.2)[0], w2) + b2
            R.output(logits, mean1, variance1, mean2, variance2)
        return logits, mean1, variance1, mean2, variance2


if __name__ == "__main__":
    train(CNN, __doc__, epochs=8, lr=1e-3)
