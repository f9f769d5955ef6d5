from gradsmith.ir.attrs import Attrs


def test_attributes_compare_floats_exactly():
    assert Attrs({"a": float("nan")}) == Attrs({"a": float("nan")})
    assert Attrs({"a": (0.0,)}) != Attrs({"a": (-0.0,)})
