import numpy as np
import pytest
from safetensors.numpy import save_file

import gradsmith as gs
from gradsmith.ir import Weight
from gradsmith.training.files.modules import load_module, save_module
from tests.training.models import mlp


def test_a_module_comes_back_with_its_weights_roles_and_ties(tmp_path):
    tied = Weight(np.arange(18, dtype="float32").reshape(3, 6).T, "frozen", ("other",))
    module = mlp().with_weights({**mlp().weights, "b.weight": tied})
    save_module(module, tmp_path / "net.py")
    loaded = load_module(tmp_path / "net.py")
    gs.assert_structural_equal(loaded, module)
    assert [param.name_hint for param in loaded["backbone"].params[1:]] == list(loaded.weights)
    for name, weight in module.weights.items():
        found = loaded.weights[name]
        np.testing.assert_array_equal(found.array, weight.array)
        assert (found.role, found.aliases) == (weight.role, weight.aliases)


def test_old_weights_do_not_outlive_their_module(tmp_path):
    save_module(mlp(), tmp_path / "net.py")
    save_module(mlp().with_weights({}), tmp_path / "net.py")
    assert not load_module(tmp_path / "net.py").weights


@pytest.mark.parametrize("text", ["{", "[]", '{"a.bias": ["boss", []]}', '{"b": ["state", []]}'])
def test_malformed_roles_are_refused(tmp_path, text):
    save_module(mlp(), tmp_path / "net.py")
    path = tmp_path / "net.weights.safetensors"
    save_file({"a.bias": np.zeros(6)}, path, {"gradsmith.weights": text})
    with pytest.raises(gs.Error, match="corrupt"):
        load_module(tmp_path / "net.py")
