import numpy as np
import pandas as pd
import pytest

import gradsmith as gs
from tests.training.models import assert_close, classifier

FRAME = pd.DataFrame(
    {
        "age": [0.5, -1.0, 2.0],
        "owner": [True, False, True],
        "rooms": pd.array([1, 2, 3], "Int64"),
        "urban": pd.array([False, True, True], "boolean"),
    },
    index=[7, 8, 9],
)
X, Y = np.array([[0.5, 1, 1, 0], [-1, 0, 2, 1], [2, 1, 3, 1]], "float32"), np.arange(3)
TURNED, LABELS = FRAME[FRAME.columns[::-1]], pd.Series(Y, dtype="Int64")


def test_columns_are_matched_by_name(tmp_path):
    trainer, plain = classifier(), classifier()
    trainer.fit(FRAME, LABELS, progress=False)
    trainer.update(TURNED, LABELS)
    trainer.fit([(TURNED, LABELS)], progress=False)
    plain.fit([(X, Y)] * 3, progress=False)
    assert_close(trainer.export_params(), plain.export_params())
    assert trainer.evaluate(TURNED, LABELS) == plain.evaluate(X, Y)
    trainer.save(tmp_path / "run")
    for load in ("load", "load_params"):
        getattr(other := classifier(), load)(tmp_path / "run")
        np.testing.assert_array_equal(other.predict(TURNED), plain.predict(X))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.rename(columns={"age": "years"}), "lacks age"),
        (FRAME.assign(price=1), "also has price"),
        (FRAME[["age", *FRAME.columns]], "repeated"),
        (FRAME.assign(rooms=pd.array([1, None, 3], "Int64")), "'rooms' of x .* in the row 8"),
        (FRAME.assign(age=[1, 2, np.nan]), "'age' of x has a missing value"),
        (FRAME.assign(owner=list("abc")), "'owner' of x must be an array of real numbers"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(frame, message):
    trainer = classifier()
    trainer.predict(FRAME)
    with pytest.raises(gs.Error, match=message):
        trainer.predict(frame)
