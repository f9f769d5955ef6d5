#!/usr/bin/env bash
# Installs the committed tree and trains as a user would, with no extras and no C compiler on PATH:
# once from a wheel with the oldest dependencies that pyproject.toml allows, once from git.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
mkdir tools
ln -s "$(command -v git)" tools/git

python3 -m venv builder
builder/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist "git+file://$root"
oldest=$(python3 - "$root/pyproject.toml" <<'PY'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    print(*(each.replace(">=", "==") for each in tomllib.load(file)["project"]["dependencies"]))
PY
)
awk '/^```python/ {on = 1; next} /^```/ {on = 0} on' "$root/docs/tour.md" > tour.py
cat >> tour.py <<'PY'
open("net.py", "w").write(Net.script())
np.savez("data.npz", points=points, targets=inside)
mesh = gs.ParallelConfig(data_parallel=2)
needs = {
    "onnx": lambda: gs.from_onnx("model.onnx"),
    "torch": lambda: gs.from_torch(None, ()),
    "plot": lambda: history.plot("loss.png"),
    "mpi": lambda: gs.Trainer.create(
        Net, gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(0.1), parallel_config=mesh
    ),
}
for extra, call in needs.items():
    try:
        call()
    except gs.Error as error:
        assert f"gradsmith[{extra}]" in str(error), error
    else:
        raise AssertionError(f"the extra {extra} should be missing")
PY

check() {
  python3 -m venv "$1"
  (
    export PATH="$work/$1/bin:$work/tools" GRADSMITH_CACHE_DIR="$work/$1/cache"
    python -m pip install --quiet "${@:2}"
    python tour.py > /dev/null
    gradsmith train net.py data.npz --output "$1.safetensors"
    gradsmith eval net.py data.npz --weights "$1.safetensors"
    gradsmith train --help > /dev/null
  )
  echo "$1: works"
}
# shellcheck disable=SC2086
check wheel dist/*.whl $oldest
check git "git+file://$root"
