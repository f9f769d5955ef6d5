import pytest

import gradsmith as gs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_parallel": 0}, "at least 1"),
        ({"model_parallel": 1.5}, "an integer"),
        ({"shard": ["w"]}, "maps patterns"),
        ({"shard": {"w": "mp"}}, "for each axis"),
        ({"shard": {"w": ("mp", "mp")}}, "no name twice"),
        ({"shard": {"w": ("dp",)}}, 'split over "mp"'),
    ],
)
def test_a_bad_mesh_is_an_error(options, message):
    with pytest.raises(gs.Error, match=message):
        gs.ParallelConfig(**options)


def test_a_trainer_and_its_loss_must_agree():
    loss = gs.loss.MSELoss(parallel_config=gs.ParallelConfig(2))
    with pytest.raises(ValueError, match="but its loss has"):
        gs.Trainer.create(None, loss, None, parallel_config=gs.ParallelConfig(1, 2))
