import duckdb
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.cli.tables import read_table
from tests.training.models import var

X, Y = var("x", ("n", 2)), var("labels", ("n",), "int64")
CLEAN = "größe,b,y\n1,2.5,0\n-3,1234.25,1\n"


@pytest.fixture
def read(tmp_path):
    def read(content, inputs=(), targets=("y",), known=None, params=((X,), (Y,)), name="t[1].csv"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        known = {} if known is None else known
        arrays = read_table(tmp_path / name, *params, inputs, targets, known)
        return [array.tolist() for group in arrays for array in group]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n", 2).encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "größe;b;y\n1;2,5;0\n-3;1.234,25;1\n".encode("cp1252"),
        "sep=;\ngröße;b;y\n1;2.5;0\n-3;1234.25;1\n",
        'größe, b, Y\n1, 2.5, False\n\u22123,"1,234.25", True\n',
        "größe,b,y\n\uff11,2.5,0\n(3),1 234.25,1\n",
        f"Results, 2024,\n,,\n{CLEAN},,\n\n",
        f"# exported in 2024\n\n{CLEAN}",
        ",y,größe,b,\n0,0,1,2.5,\n1,1,-3,1234.25,\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    known = {}
    assert read(content, known=known) == [[[1, 2.5], [-3, 1234.25]], [0, 1]]
    assert known["x"] == ["größe", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,y\n1,2,0\n3,,1\n", "row 2 below the header, column b: the cell is empty"),
        ("a,b,y\n1,2,0\n3,4\n5,6,1\n", "row 2 below the header, column y: the cell is empty"),
        ("a,b,y\n1,2,0\n3,4,1,9\n5,6,1\n", "row 2 .* number 4: '9' is in a column with no name"),
        ("a,b,y\n#N/A,2,0\n3,4,1\n", "row 1 below the header, column a: '#N/A' is not a finite"),
        ("a,b,y\n1,nan,0\n", "column b: 'nan' is not a finite number"),
        ("a,b,y\n1,1e60,0\n", "column b: '1e60' cannot be taken as float32"),
        ("a,b,y\n1,2,0.5\n", "column y: '0.5' cannot be taken as int64"),
        ("a;b;y\n1;1.234;0\n", "'1.234' could be 1.234 or 1234"),
        ("a;b;y\n1,5;2,5;0\n1.5;2;1\n", "row 2 .* '1.5' is not written like the other numbers"),
        ("a,a,y\n1,2,0\n", "2 columns named a"),
        ("a,b,c,y\n1,2,3,0\n", "takes 2 columns, but .* gives it 3: a, b, c"),
        ("a,b,yy\n1,2,0\n", "no column y\nhint: did you mean yy"),
        ("1,2,0\n3,4,1\n", "no header"),
        ("a,b,y\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(gs.Error, match=message):
        read(content)


def test_columns_follow_their_names_from_training(read):
    known, only_x = {"x": ["a", "b"]}, ((X,), ())
    shuffled = "id,b,a\nfirst,2,1\n"
    assert read(shuffled, (), (), known, only_x) == [[[1, 2]]]
    assert read(shuffled, ("b", "a"), (), known, only_x) == [[[1, 2]]]
    with pytest.raises(gs.Error, match="lacks b, which x was trained on"):
        read("a,c\n1,2\n", (), (), known, only_x)
    assert read("a,c\n1,2\n", ("c,a",), (), known, only_x) == [[[2, 1]]]
    assert read("1,0\n7,8\n", (), (), {"x": ["0", "1"]}, only_x) == [[[8, 7]]]


def test_several_inputs_and_other_shapes(read):
    params = (var("user", ("n",), "int32"), var("image", ("n", 2, "width"))), ()
    assert read("a,b,user,c,d\n1,2,9,3,4\n", (), (), None, params) == [[9], [[[1, 2], [3, 4]]]]
    assert read("a,b,c\n1,2,3\n", ("c", "b,a"), (), None, params) == [[3], [[[2], [1]]]]
    with pytest.raises(gs.Error, match=r"which columns .* are user, image"):
        read("a,b,c\n1,2,3\n", (), (), None, params)
    with pytest.raises(gs.Error, match="name it with --target"):
        read(CLEAN, targets=())


def test_parquet(read, tmp_path):
    def write(query):
        duckdb.sql(query).write_parquet(str(tmp_path / "t[1].parquet"))

    (tmp_path / "t1.parquet").write_text("not the file that is meant")
    write("SELECT 0.1::FLOAT a, true y, 2.5::DECIMAL b, 7 __index_level_0__")
    assert read(None, name="t[1].parquet") == [[[float(np.float32(0.1)), 2.5]], [1]]
    write("FROM (VALUES (1, 2, 0), (3, NULL, 1)) t(a, b, y)")
    with pytest.raises(gs.Error, match="row 2, column b: the cell is empty"):
        read(None, name="t[1].parquet")
    write("SELECT DATE '2024-01-02' a, [1, 2] b, 0 y")
    with pytest.raises(gs.Error, match="row 1, column a: '2024-01-02' is not a finite number"):
        read(None, name="t[1].parquet")
    with pytest.raises(gs.Error, match=r"cannot read .*t1\.parquet"):
        read(None, name="t1.parquet")
