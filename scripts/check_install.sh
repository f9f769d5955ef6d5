#!/usr/bin/env bash
# Installs the committed tree as a user would, with no extras, and trains with no C compiler on PATH:
# once from a wheel with the oldest dependencies that pyproject.toml allows, once from git.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m pip wheel --quiet --no-deps --wheel-dir dist "git+file://$root"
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
for call, extra in ((lambda: gs.from_onnx("m.onnx"), "onnx"), (lambda: gs.from_torch(None, ()), "torch")):
    try:
        call()
    except gs.Error as error:
        assert f"gradsmith[{extra}]" in str(error), error
    else:
        raise AssertionError(f"the extra {extra} should be missing")
PY

check() {
  python3 -m venv "$1"
  "$1/bin/python" -m pip install --quiet "${@:2}"
  export GRADSMITH_CACHE_DIR="$work/$1/cache"
  PATH="$work/$1/bin" python tour.py > /dev/null
  PATH="$work/$1/bin" gradsmith train net.py data.npz --output "$1.safetensors"
  PATH="$work/$1/bin" gradsmith train --help > /dev/null
  echo "$1: works"
}
# shellcheck disable=SC2086
check wheel dist/*.whl $oldest
check git "git+file://$root"
