import json
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.export.state_file import State, decode, encode
from gradsmith.ir.dtypes import DTYPES, numpy_dtype
from tests.export.test_code import make_trainer
from tests.training.models import everything

FIXTURE = Path(__file__).parents[1] / "data" / "library_v1.state"


def sealed(description, arrays=b"", version=1):
    """A file as docs/exporting.md describes it."""
    rest = struct.pack("<Q", len(description)) + description + arrays
    return b"GSMSTATE" + struct.pack("<II", version, zlib.crc32(rest)) + rest


def test_the_bytes_are_as_documented():
    arrays = {"b": np.int64(7), "é": np.arange(4, dtype="u1").reshape(2, 2).T}
    text = (
        rb'{"optimizer":"SGD","frozen":"ab","arrays":[["b","int64",[]],["\u00e9","uint8",[2,2]]]}'
    )
    assert encode(State("SGD", "ab", arrays)) == sealed(text, b"\7\0\0\0\0\0\0\0\0\2\1\3")


def test_every_dtype_and_empty_arrays_round_trip():
    arrays = {dtype: np.arange(3).astype(numpy_dtype(dtype)) for dtype in DTYPES}
    arrays["empty"] = np.zeros((2, 0), "f")
    found = decode(bytes(encode(State("SGD", "", arrays))), "file").arrays
    assert {k: (x.dtype, x.shape, x.tobytes()) for k, x in found.items()} == {
        k: (x.dtype, x.shape, x.tobytes()) for k, x in arrays.items()
    }


@pytest.mark.parametrize(
    "listed",
    [
        [["a", "float32", [2]]],
        [["a", "float32", [-1]]],
        [["a", "float32", [True]]],
        [["a", "float32", [0, 10**30]]],
        [["a", "float32", [1] * 100]],
        [["a", "float32", [9] * 100_000]],
        [["a", "object", [1]]],
        [["a", "uint8", [2]], ["a", "uint8", [2]]],
        [["a", ["float32"], [1]]],
        [],
        None,
    ],
)
def test_a_false_description_under_a_true_checksum_is_refused(listed):
    text = json.dumps({"optimizer": "SGD", "frozen": "", "arrays": listed}).encode()
    with pytest.raises(gs.Error, match="corrupt"):
        decode(sealed(text, bytes(4)), "file")


def test_a_newer_version_is_named():
    with pytest.raises(gs.Error, match="version 2"):
        decode(sealed(b"{}", version=2), "file")


def test_damaged_files_raise_only_our_errors_and_change_nothing(tmp_path):
    trainer, rng, path = make_trainer(), random.Random(0), tmp_path / "damaged.state"
    refused = 0
    for _ in range(400):
        file = bytearray(FIXTURE.read_bytes())
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(file))
            file[at : at + rng.randrange(3)] = rng.choices(
                b'019-e[]{}",:\\\xff', k=rng.randrange(3)
            )
        if rng.random() < 0.8:
            struct.pack_into("<I", file, 12, zlib.crc32(file[16:]))
        path.write_bytes(file[: rng.choice([None, None, rng.randrange(len(file))])])
        before = {name: array.tobytes() for name, array in everything(trainer).items()}
        try:
            trainer.load(path)  # a changed weight under a true checksum is a good file
        except gs.Error:
            refused += 1
            assert {name: x.tobytes() for name, x in everything(trainer).items()} == before
    assert 200 < refused < 400
