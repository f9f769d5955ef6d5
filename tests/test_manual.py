import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import PAGES, ROOT, run

# Pages that need processes of their own: for ranks, or because they register ops or losses.
LAUNCHERS = {
    "distributed.md": [Path(sys.executable).with_name("mpiexec"), "-n", "4"],
    "extending.md": [],
    "losses.md": [],
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name in LAUNCHERS:
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        command = [*LAUNCHERS[page.name], sys.executable, "-m", "tests.manual", page]
        subprocess.run(command, check=True, timeout=300)
    else:
        run(page)


def test_the_architectures_excerpts_are_from_its_dump():
    page = ROOT / "docs/architecture.md"
    dump, text = run(page)["dump"], page.read_text(encoding="utf-8")
    excerpts = re.findall(r'(?ms)^# dump\["(\w+)"\]\n(.*?)^```', text)
    assert excerpts
    for stage, excerpt in excerpts:
        lines = (" ".join(line.split()) for line in dump[stage].splitlines())  # in their order
        for shown in excerpt.splitlines():
            pattern = ".*".join(map(re.escape, shown.strip().split("...")))
            assert any(re.fullmatch(pattern, line) for line in lines), f"{stage}: {shown}"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    for page in PAGES:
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
