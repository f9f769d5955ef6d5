import gzip
import re
import runpy
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
LABELS = np.arange(8, dtype="uint8") % 2
IMAGES = (np.eye(28, dtype="uint8")[LABELS * 20, :, None] * 255).repeat(28, 2)


def test_the_demo_reaches_96_percent(capsys):
    runpy.run_path(str(EXAMPLES / "digits.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) >= 96


@pytest.mark.parametrize(
    ("name", "missing", "extra"),
    [
        ("digits.py", "sklearn.datasets", "demo"),
        ("cortex_m/export.py", "sklearn.datasets", "demo"),
        ("finetune_gpt2.py", "torch", "torch"),
        ("cartpole.py", "gymnasium", "torch,demo"),
        ("oscillator.py", "torch", "torch,plot"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, name, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SystemExit, match=rf'pip install "gradsmith\[{extra}\]"'):
        runpy.run_path(str(EXAMPLES / name))


@pytest.fixture
def fashion(tmp_path, monkeypatch):
    """The example, with a tiny data set in `tmp_path / "site"` that a local server publishes."""
    monkeypatch.syspath_prepend(EXAMPLES)
    import fashion_mnist

    (site := tmp_path / "site").mkdir()
    for name, array in zip(fashion_mnist.FILES, [IMAGES, LABELS] * 2, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (site / f"{name}.gz").write_bytes(gzip.compress(header + array.tobytes()))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fashion_mnist, "PUBLISHER", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion_mnist, "DEBIAN", tmp_path / "debian")
        monkeypatch.setattr(fashion_mnist, "CACHE", tmp_path / "cache")
        yield fashion_mnist
        server.shutdown()


def test_the_data_is_downloaded_once(fashion, tmp_path):
    fashion.load(None)
    (tmp_path / "site").rename(tmp_path / "gone")
    images, _, _, labels = fashion.load(None)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


def test_debians_copy_comes_before_a_download(fashion, tmp_path):
    (tmp_path / "site").rename(fashion.DEBIAN)
    assert len(fashion.load(None)) == 4
    assert not fashion.CACHE.exists()


def test_bad_sources_are_explained_and_not_cached(fashion, tmp_path):
    first = tmp_path / "site" / f"{fashion.FILES[0]}.gz"
    first.write_bytes(first.read_bytes()[:30])
    with pytest.raises(SystemExit, match="not a whole IDX file"):
        fashion.load(None)
    first.unlink()
    with pytest.raises(SystemExit, match=r"cannot download .* 404"):
        fashion.load(None)
    with pytest.raises(SystemExit, match="has no train-images"):
        fashion.load(tmp_path)
    assert not fashion.CACHE.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fashion_mnist.py", "fashion_cnn.py"])
def test_the_models_learn_a_tiny_data_set(fashion, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "site"), "--epochs", "15"])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out == "test accuracy: 100.00%\n"
