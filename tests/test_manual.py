import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/tour.md", "docs/extending.md"])
def test_the_examples_run(page, tmp_path):
    text = (ROOT / page).read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples), encoding="utf-8")
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {link}"


def test_the_readme_lists_every_page():
    for page in ROOT.glob("docs/*.md"):
        assert f"](docs/{page.name})" in prose(ROOT / "README.md")


def test_importing_loads_no_heavy_dependency():
    heavy = "{'llvmlite', 'torch', 'onnx', 'mpi4py', 'matplotlib', 'rich', 'ml_dtypes'}"
    check = f"import sys, gradsmith; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
