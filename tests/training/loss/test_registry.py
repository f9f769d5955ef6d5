import pytest

import gradsmith as gs


def test_build_makes_a_registered_loss_and_leaves_the_config():
    @gs.loss.register
    class ScaledLoss(gs.loss.Loss):
        def __init__(self, factor):
            super().__init__("scaled_loss", 1)
            self.factor = factor

    config = {"type": "ScaledLoss", "factor": 3}
    assert gs.loss.build(config).factor == 3
    assert config == {"type": "ScaledLoss", "factor": 3}


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ValueError, match="already has a loss named MSELoss"):
        gs.loss.register(type("MSELoss", (gs.loss.Loss,), {}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "MseLoss"}, "there are .*MSELoss"),
        ({}, 'no loss of "type" None'),
        ({"type": "MSELoss", "delta": 1}, "unexpected keyword argument 'delta'"),
        ("MSELoss", "expected a dict"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(gs.Error, match=message):
        gs.loss.build(config)
