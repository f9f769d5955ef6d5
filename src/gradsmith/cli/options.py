"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

USUAL_LR = 1e-3

Model = Annotated[
    Path,
    Argument(
        metavar="MODEL", help="An .onnx file, a .pt2 from torch.export.save, or a script file."
    ),
]
Data = Annotated[
    list[Path],
    Argument(
        metavar="DATA", help="A .csv, .tsv or .parquet table, or .npz, .npy and .safetensors files."
    ),
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="KEY", help="The array or columns for an input. Repeat it for each."),
]
Targets = Annotated[
    list[str] | None,
    Option("--target", metavar="KEY", help="The array or column for a target. Repeat it for each."),
]
Weights = Annotated[
    Path | None, Option(help="A checkpoint, a safetensors file or a library's state.")
]
LossName = Annotated[
    str,
    Option(
        "--loss",
        help="cross_entropy, bce, mse, l1, huber, none (the model returns its loss), the name of "
        'a loss\'s class, or JSON such as {"type": "HuberLoss", "delta": 2}.',
    ),
]
ClassAxis = Annotated[
    int | None,
    Option(help="For cross entropy, where the shapes do not tell it."),
]
BatchSize = Annotated[
    int | None, Option(min=1, help="Rows in a batch. A model of fixed size uses its own.")
]
Rate = Annotated[float | None, Option(help=f"The learning rate: {USUAL_LR}, or the checkpoint's.")]
WeightDecay = Annotated[float | None, Option(help="By default, the optimizer's own.")]
ClipNorm = Annotated[float | None, Option(help="The greatest norm of the gradients.")]
Accumulate = Annotated[int, Option(min=1, help="Batches in one optimizer step.")]
Force = Annotated[bool, Option("--force", help="Overwrite files that exist.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

OptimizerName = StrEnum("OptimizerName", "sgd momentum adam adamw adagrad rmsprop lion muon")
Decay = StrEnum("Decay", "constant cosine linear")
Precision = StrEnum("Precision", "float32 bfloat16")

OptimizerOption = Annotated[
    OptimizerName, Option("--optimizer", case_sensitive=False, help="momentum is SGD with 0.9.")
]
PrecisionOption = Annotated[Precision, Option("--precision", help="Of the matrix products.")]
Trainable = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Train only the parameters that match. It may be repeated."),
]
