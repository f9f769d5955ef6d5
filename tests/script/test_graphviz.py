import re

import gradsmith as gs
from gradsmith.script.graphviz import to_graphviz
from tests.script.texts import function_of

QUOTED = r'"(?:[^"\\\n]|\\.)*"'


def test_each_use_is_an_edge():
    text = to_graphviz(function_of("a = x * 2 | t = (a, y) | b = t[1] | return b, x"))
    labels = dict(re.findall(r'(\w+) \[label="([^"\\]*)', text))
    edges = {(labels[a], labels[b]) for a, b in re.findall(r"(\w+) -> (\w+);", text)}
    assert edges == {
        ("x", "a = multiply"),
        ("const(2.0)", "a = multiply"),
        ("a = multiply", "t = tuple"),
        ("y", "t = tuple"),
        ("t = tuple", "b = [1]"),
        ("b = [1]", "return"),
        ("x", "return"),
    }


def test_names_stay_inside_their_labels():
    def skeleton(name):
        x = gs.Var(name, gs.TensorType(()))
        return re.sub(QUOTED, "", to_graphviz(gs.IRModule({name: gs.Function([x], -x)})))

    assert skeleton('"]; a -> b \\') == skeleton("}\n\ud800&\\N") == skeleton("plain")
