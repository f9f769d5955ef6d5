"""A backbone that computes its own loss, as a model that only predicts."""

from dataclasses import replace
from typing import NamedTuple

from gradsmith.ir import Var, postorder
from gradsmith.training.step.backbone import Backbone


class Unlabelled(NamedTuple):
    """`backbone` gives the results after the loss, and `labels` are what they are judged by."""

    backbone: Backbone
    labels: tuple[Var, ...]


def without_loss(backbone: Backbone) -> Unlabelled | None:
    """None unless `backbone`, whose first result is its loss, has labels and other results.

    Labels are the inputs that only the loss reads, and one that is called so: a decoder makes its
    own input of that.
    """
    predictions = backbone.predictions[1:]
    read = set(postorder([*predictions, *backbone.new_states]))
    labels = tuple(x for x in backbone.inputs if x not in read or x.name_hint == "labels")
    inputs = tuple(x for x in backbone.inputs if x in read)
    if not (predictions and labels and inputs):
        return None
    gone = set(backbone.inputs) - read
    conditions = tuple(x for x in backbone.conditions if gone.isdisjoint(postorder([x])))
    rest = replace(backbone, inputs=inputs, predictions=predictions, conditions=conditions)
    return Unlabelled(rest, labels)
