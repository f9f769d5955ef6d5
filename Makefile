# Every target makes .venv and installs what it needs. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-models test-families test-opinfo test-browser test-windows test-aarch64 lint fuzz fuzz-loops fuzz-jit bench bench-programs check-install clean

demo: .venv/.demo
	$(BIN)/python examples/digits.py

test: .venv/.test
	$(BIN)/pytest -q -n auto --dist worksteal

test-slow: .venv/.test
	$(BIN)/pytest -q -n auto --dist loadfile -m 'slow and not models'

test-models: .venv/.test
	$(BIN)/pytest -q -m models

test-families: .venv/.test
	$(BIN)/pytest -q -n auto -m families

# OPINFO="--ops fft --resume wrong" narrows it; see --help.
test-opinfo: .venv/.test
	$(BIN)/python -m tests.frontends.torch.opinfo $(OPINFO)

# It also needs Chromium: on PATH, or named by CHROMIUM.
test-browser: .venv/.test
	$(BIN)/pytest -q -m browser tests/examples/test_browser.py

# On emulated hosts, which docs/hosts.md describes. SHORT=1 runs only what differs between hosts.
test-windows test-aarch64: test-%: .venv/.test
	$(BIN)/python -m tests.hosts.emulated $* $(if $(SHORT),--short)

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src tests/ops/typed_calls.py
	$(BIN)/mypy --strict --platform win32 --follow-imports skip $(addprefix src/gradsmith/hosts/,__init__.py cores.py windows.py)
	$(BIN)/lint-imports

PROGRAMS ?= 20000
SEED ?= 0
fuzz: .venv/.test
	$(BIN)/python -m tests.fuzz --programs $(PROGRAMS) --seed $(SEED) --rotate

fuzz-loops: .venv/.test
	$(BIN)/python -m tests.fuzz.control --programs $(PROGRAMS) --seed $(SEED)

SCRIPTS ?= 1000
fuzz-jit: .venv/.test
	$(BIN)/python -m tests.capture.fuzz --scripts $(SCRIPTS) --seed $(SEED)

bench: .venv/.bench
	$(BIN)/python benchmarks/compare.py

bench-programs: .venv/.bench
	$(BIN)/python benchmarks/compare_programs.py

check-install:
	scripts/check_install.sh

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
