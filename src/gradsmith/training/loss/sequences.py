"""The loss of sequences whose alignment with their labels is unknown."""

from typing import Any

from gradsmith.errors import ShapeError
from gradsmith.ir import Expr, TensorType, symbol
from gradsmith.ops.attributes import flag, integer
from gradsmith.ops.nn.activations import log_softmax
from gradsmith.ops.nn.ctc import ctc_loss
from gradsmith.ops.primitives.arithmetic import maximum
from gradsmith.ops.tensor.shapes import permuted
from gradsmith.training.loss.base import Loss, option
from gradsmith.training.loss.registry import register


@register
class CTCLoss(Loss):
    """Connectionist temporal classification of `log_softmax(predictions)`, as in PyTorch.

    The predictions are (time, batch, classes), or (batch, time, classes) with `batch_first`. The
    targets are padded rows. The mean is over the rows' losses, each divided by its target length.
    """

    def __init__(
        self,
        reduction: str = "mean",
        blank: int = 0,
        zero_infinity: bool = False,
        batch_first: bool = False,
        *,
        parallel_config: Any = None,
    ) -> None:
        super().__init__("ctc_loss", 1, reduction, parallel_config=parallel_config)
        self.blank: int = option("blank", integer, blank)
        self.zero_infinity: bool = option("zero_infinity", flag, zero_infinity)
        self.batch_first: bool = option("batch_first", flag, batch_first)

    def class_axis(self, predictions: Expr) -> int:
        return predictions.ndim - 1

    def _axes(self, predictions: Expr | TensorType) -> tuple[int, int, int]:
        """Where time, the batch and the classes are."""
        if predictions.ndim != 3:
            wanted = "batch, time" if self.batch_first else "time, batch"
            raise ShapeError(
                f"the predictions must be ({wanted}, classes), not {predictions.shape}"
            )
        return (1, 0, 2) if self.batch_first else (0, 1, 2)

    def unreduced(
        self, predictions: Expr, targets: Expr, input_lengths: Expr, target_lengths: Expr
    ) -> Expr:
        log_probs = permuted(log_softmax(predictions), self._axes(predictions))
        options = self.blank, self.zero_infinity
        losses = ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
        if self.reduction != "mean":
            return losses
        return losses / maximum(target_lengths, 1).astype(losses.dtype)

    def target_types(self, *predictions: TensorType) -> dict[str, TensorType]:
        rows = predictions[0].shape[self._axes(predictions[0])[1]]
        lengths = dict.fromkeys(("input_lengths", "target_lengths"), TensorType((rows,), "int64"))
        return {"targets": TensorType((rows, symbol("longest_target")), "int64"), **lengths}
