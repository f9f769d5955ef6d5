# The tests that need only Python, and random programs, on each kind of real machine.
name: hosts

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      CI: "" # or a missing cross toolchain would fail its tests, where it should skip them
    steps:
      - run: git config --global core.autocrlf false # stored files are compared byte for byte
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --editable ".[onnx,tables]" hypothesis mpmath pandas pytest pytest-xdist scipy tensorboardX
      - run: python -m pytest -q -n auto -p tests.hosts.portable
      - run: python -m tests.fuzz --programs 200 --rotate
