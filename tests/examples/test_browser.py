import os
import re
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.export.devices import require, run

pytestmark = pytest.mark.browser
EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"
CHROMIUM = os.environ.get("CHROMIUM", "chromium")
OFFLINE = (
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
    "--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)  # fmt: skip


@pytest.fixture
def address(tmp_path):
    require("clang", "wasm-ld", CHROMIUM)
    run("make", "-s", "page", f"PYTHON={sys.executable}", f"BUILD={tmp_path}/page", folder=EXAMPLE)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "page")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_page_trains_and_draws_its_loss(address, tmp_path):
    flags = ["--headless", "--disable-gpu", f"--user-data-dir={tmp_path}/profile", *OFFLINE]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # it does not start as root otherwise
    # Virtual time stands still while the page computes or downloads, so a slow machine passes too.
    flags += ["--virtual-time-budget=60000", f"--screenshot={tmp_path}/page.png", "--dump-dom"]
    page = run(CHROMIUM, *flags, address)
    status = re.search(r'id="status"[^>]*>([^<]*)', page)[1]
    right = re.search(r"(\d+) of 360 held-out", status)
    assert right and int(right[1]) >= 0.95 * 360, status
    points = re.search(r'points="([^"]*)"', page)[1].split()
    losses = [(250 - float(point.split(",")[1])) / 100 for point in points]
    assert len(losses) > 50 and losses[0] > 1.5 and 0 <= losses[-1] < 0.1
