"""What `fit` returns."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.files import PathLike, as_path, replacing


class History(Mapping[str, list[float]]):
    """A value for each finished epoch, by name: `history["loss"]`, `history["val_accuracy"]`.

    `batch_losses` has the loss of every batch of this call of `fit`, and `stopped_early` says
    whether a callback or `patience` ended it. `best_epoch`, counted from 1, is by `monitor`.
    """

    def __init__(
        self,
        records: Sequence[Mapping[str, float]],
        batch_losses: Sequence[float] = (),
        stopped_early: bool = False,
        best_epoch: int | None = None,
    ) -> None:
        names = dict.fromkeys(name for record in records for name in record) or ["loss"]
        self._series = {name: [each.get(name, math.nan) for each in records] for name in names}
        self.epochs, self.best_epoch = len(records), best_epoch
        self.batch_losses, self.stopped_early = batch_losses, stopped_early

    def __getitem__(self, name: str) -> list[float]:
        return self._series[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        return f"History({self._series})"

    def plot(self, path: PathLike) -> None:
        """Draw each metric against the epoch, in the format that the suffix of `path` names."""
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
        except ImportError:
            raise UnsupportedError(
                "plotting needs matplotlib", hint="pip install 'gradsmith[plot]'"
            ) from None
        metrics = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        figure = Figure(figsize=(4.5 * len(metrics), 3.5), layout="constrained")
        suffix = as_path(path).suffix.removeprefix(".").lower() or "png"
        if suffix not in figure.canvas.get_supported_filetypes():
            raise InvalidValueError(f"cannot plot to a .{suffix} file", hint="use .png or .svg")
        panels = figure.subplots(1, len(metrics), squeeze=False)[0]
        for metric, axes in zip(metrics, panels, strict=True):
            for name, label in ((metric, "training"), (f"val_{metric}", "validation")):
                if name in self:
                    axes.plot(range(1, self.epochs + 1), self[name], marker=".", label=label)
            axes.set_title(metric, parse_math=False)
            axes.set_xlabel("epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        with replacing(path) as temporary:
            figure.savefig(temporary, format=suffix)
