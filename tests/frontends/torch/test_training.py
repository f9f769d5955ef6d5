"""Five training steps against PyTorch's: small models always, pretrained ones with -m models."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.frontends.torch.agreement import Lambda, tensors_in
from tests.frontends.torch.test_architectures import TEXT, gpt2, sequences

SHAPES = [(2, 9), (3, 5), (1, 7), (2, 4), (3, 6)]  # batch and sequence, step by step


def assert_trains_alike(model, batches, dynamic=None, lr=1e-3):
    """`batches` pairs keyword inputs with labels, or with None if the model gives its own loss."""
    before = {name: value.clone() for name, value in model.state_dict().items()}
    own_loss = batches[0][1] is None
    backbone = gs.from_torch(model, batches[0][0], dynamic)
    loss = None if own_loss else gs.loss.CrossEntropyLoss()
    trainer = gs.Trainer.create(backbone, loss, gs.optimizer.MomentumSGD(lr, 0.9))
    del backbone
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9)
    for inputs, labels in batches:
        output = model(**inputs)
        first = output[0] if isinstance(output, dict) else tensors_in(output)[0]
        expected = first if own_loss else F.cross_entropy(first, labels)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        actual = trainer.update(inputs, () if own_loss else labels)
        assert float(actual) == pytest.approx(expected.item(), rel=1e-3)

    exported = trainer.export_params() | trainer.export_states()
    trained = {name: torch.from_numpy(value) for name, value in exported.items()}
    torch.testing.assert_close(trained, dict(model.state_dict()), rtol=1e-3, atol=1e-3)
    assert_changed_alike(before, trained, model)
    model.load_state_dict(trained, strict=True)


def assert_changed_alike(before, trained, model):
    """At a low rate the weights barely move, so only their changes can tell a wrong step."""
    actual, expected = (
        torch.cat([(after[name] - before[name]).ravel() for name, _ in model.named_parameters()])
        for after in (trained, model.state_dict())
    )
    # ResNet-50 differs by under 2%, and a rate that is wrong by a tenth gives 10%.
    assert (actual - expected).norm() < 0.05 * expected.norm()


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model.train()


def train_language_model(model, lr):
    ids = [torch.randint(model.config.vocab_size, shape) for shape in SHAPES]
    batches = [({"input_ids": each, "labels": each}, None) for each in ids]
    assert_trains_alike(without_dropout(model), batches, sequences("input_ids", "labels"), lr)


def train_text_classifier(model, lr):
    batches = []
    for rows, length in SHAPES:
        ids = torch.randint(model.config.vocab_size, (rows, length))
        mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
        batches.append(
            ({"input_ids": ids * mask, "attention_mask": mask}, torch.randint(2, (rows,)))
        )
    dynamic = sequences("input_ids", "attention_mask")
    assert_trains_alike(without_dropout(model), batches, dynamic, lr)


def train_image_classifier(model, size, lr):
    batches = [
        ({"pixel_values": torch.randn(rows + 1, 3, size, size)}, torch.randint(2, (rows + 1,)))
        for rows, _ in SHAPES
    ]
    assert_trains_alike(model.train(), batches, lr=lr)


def test_small_gpt2():
    train_language_model(gpt2(), lr=0.1)


def test_small_bert():
    train_text_classifier(hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), lr=0.1)


def test_small_resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    train_image_classifier(hf.ResNetForImageClassification(config), 24, lr=0.01)


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 8, batch_first=True),
    "gru": lambda: nn.GRU(8, 8, batch_first=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_sequence_layers(name):
    model = Lambda(lambda x, layer: tensors_in(layer(x))[0][:, -1], LAYERS[name]())
    batches = [({"x": torch.randn(rows, 4, 8)}, torch.randint(8, (rows,))) for rows, _ in SHAPES]
    assert_trains_alike(model, batches, lr=0.1)


@pytest.mark.models
def test_distilgpt2():
    train_language_model(hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), lr=1e-3)


@pytest.mark.models
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    train_text_classifier(hf.AutoModelForSequenceClassification.from_pretrained(name), lr=1e-2)


@pytest.mark.models
def test_resnet50():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    # At 1e-4, PyTorch's own float32 and float64 losses part by more than 1e-3 on these batches.
    train_image_classifier(model, 128, lr=1e-5)
