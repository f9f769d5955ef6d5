"""Data sets on ranks. Each rank is given all the data, and takes its own rows of every batch."""

from collections.abc import Iterable, Sequence

import numpy as np

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Array
from gradsmith.training.data.batches import Batch
from gradsmith.training.data.fingerprints import BATCH_VALUES, checksum
from gradsmith.training.engine.engine import Engine


def require_same(engine: Engine, fingerprint: int | str, what: str) -> None:
    """Refuse data that differ between ranks, since each would skip the others' share of its own."""
    found = engine.from_every_rank(f"compare the {what}", fingerprint)
    if others := [rank for rank, each in enumerate(found) if each != found[0]]:
        raise InvalidValueError(
            f"ranks 0 and {others[0]} have different {what}, but fit and evaluate divide each "
            "batch among the ranks themselves",
            hint="give every rank all the data, with no DistributedSampler and one seed for any "
            "shuffling or augmenting; to train on a shard for each rank, call update",
        )


def compared(engine: Engine, batches: Iterable[Batch]) -> Iterable[Batch]:
    """`batches`, each checked to be the same on all ranks."""

    def checked(batch: Batch) -> Batch:
        require_same(engine, checksum(batch[1], BATCH_VALUES), "batches")
        return batch

    return batches if engine.config is None else map(checked, batches)


def gathered(engine: Engine, own: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
    """The predictions for a whole batch, from each rank's for its rows, which lie along `axes`."""
    if engine.config is None:
        return own
    parts = engine.from_every_rank("pool predictions", own)[:: engine.config.model_parallel]
    return [
        each[0] if axis is None else np.concatenate(each, axis)
        for each, axis in zip(zip(*parts, strict=True), axes, strict=True)
    ]
