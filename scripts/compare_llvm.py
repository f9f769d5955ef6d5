"""Check that a refactor leaves the generated LLVM of the benchmark's workloads as it was.

    python scripts/compare_llvm.py [REVISION] [--workloads mlp,gpt] [--keep FOLDER]

It compares the working tree with REVISION, by default HEAD. The names of kernels are left aside.
"""

import argparse
import difflib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHOWN_LINES = 30


def write_texts(folder: Path, names: list[str]) -> None:
    """The LLVM of each workload, from whichever gradsmith is on the path."""
    from systems import for_gradsmith
    from workloads import WORKLOADS

    for name in names or WORKLOADS:
        create, _ = for_gradsmith(WORKLOADS[name])
        text = re.sub(r"(@k\d+)\.\w+", r"\1", create().dump()["llvm"])
        (folder / f"{name}.ll").write_text(text)


def texts_of(source: Path, folder: Path, workloads: str) -> dict[str, list[str]]:
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([str(source), str(ROOT / "benchmarks")])
    command = [sys.executable, __file__, "--write", str(folder), "--workloads", workloads]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    return {file.stem: file.read_text().splitlines() for file in sorted(folder.glob("*.ll"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--workloads", default="")
    parser.add_argument("--keep", type=Path, help="leave both sides' texts in this folder")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write:
        return write_texts(args.write, [name for name in args.workloads.split(",") if name])
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", args.revision, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(scratch, filter="data")
        folder = args.keep or Path(scratch)
        before = texts_of(Path(scratch, "src"), folder / "before", args.workloads)
        after = texts_of(ROOT / "src", folder / "after", args.workloads)
    for name, lines in before.items():
        print(f"{name:9}{'the same' if lines == after[name] else 'DIFFERS'} ({len(lines)} lines)")
        diff = difflib.unified_diff(lines, after[name], args.revision, "now", n=1, lineterm="")
        for _, line in zip(range(SHOWN_LINES), diff, strict=False):
            print(line[:200])
    sys.exit(before != after)


if __name__ == "__main__":
    main()
