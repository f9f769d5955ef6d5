import pytest

import gradsmith as gs
from gradsmith.target import common_target, host_target, resolve_target, runs_here


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "vector_bytes", "bits", "system"),
    [
        ("x86_64-linux-gnu", "x86_64-unknown-linux-gnu", "x86-64", 16, 64, "linux"),
        ("x86_64-linux-gnu:avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", 32, 64, "linux"),
        ("x86_64-pc-linux-musl:znver4", "x86_64-pc-linux-musl", "znver4", 64, 64, "linux"),
        ("aarch64-linux-android", "aarch64-unknown-linux-android", "generic", 16, 64, "android"),
        ("arm64-apple-macos:apple-m1", "arm64-apple-macos11.0", "apple-m1", 16, 64, "apple"),
        ("riscv64-linux-gnu", "riscv64-unknown-linux-gnu", "generic-rv64", 0, 64, "linux"),
        ("wasm32-wasi", "wasm32-unknown-wasi", "generic", 16, 32, ""),
        ("cortex-m7", "thumbv7em-unknown-none-eabihf", "cortex-m7", 0, 32, ""),
        ("cortex-m0+", "thumbv6m-unknown-none-eabi", "cortex-m0plus", 0, 32, ""),
        ("cortex-m55", "thumbv8.1m.main-unknown-none-eabihf", "cortex-m55", 16, 32, ""),
        ("rv32imafc", "riscv32-unknown-none-elf", "generic-rv32", 0, 32, ""),
        ("armv7-linux-gnueabihf", "armv7-unknown-linux-gnueabihf", "generic", 16, 32, "linux"),
        ("x86_64-windows-msvc:avx2", "x86_64-pc-windows-msvc", "x86-64-v3", 32, 64, "windows"),
        ("arm64-apple-ios-simulator", "arm64-apple-ios14.0-simulator", "generic", 16, 64, "apple"),
        ("arm64-apple-ios17.2", "arm64-apple-ios17.2", "generic", 16, 64, "apple"),
    ],
)
def test_names(name, triple, cpu, vector_bytes, bits, system):
    target = resolve_target(name)
    found = (target.triple, target.cpu, target.vector_bytes, target.pointer_bits, target.system)
    assert found == (triple, cpu, vector_bytes, bits, system)


@pytest.mark.parametrize(
    "name",
    ["", "cuda", "x86_64", "i686-windows-msvc", "aarch64-linux-gnu:avx2", "wasm32-wasi\n", 3],
)
def test_unknown_names_are_refused(name):
    with pytest.raises(gs.Error):
        resolve_target(name)


@pytest.mark.parametrize(
    "triple", ["aarch64-pc-windows-msvc", "x86_64-unknown-freebsd14", "powerpc64le-unknown-linux"]
)
def test_an_unsupported_host_is_named(triple, monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
    with pytest.raises(gs.errors.UnsupportedError, match=f"does not run on {triple}"):
        host_target.__wrapped__()


def test_only_this_machines_code_runs_here():
    assert resolve_target("llvm") == host_target() and runs_here(host_target())
    assert not any(runs_here(resolve_target(name)) for name in ("wasm32-wasi", "cortex-m4"))
    assert not runs_here(resolve_target(f"{host_target().architecture}-linux-android"))


@pytest.mark.parametrize(
    ("triple", "cpus", "common"),
    [
        ("x86_64-linux-gnu", ["znver4", "znver4"], "znver4"),
        ("x86_64-linux-gnu", ["znver4", "haswell"], "x86-64-v3"),
        ("x86_64-linux-gnu", ["nehalem", "baseline", "avx512"], "x86-64"),
        ("aarch64-linux-gnu", ["neoverse-v1", "cortex-a72"], "generic"),
    ],
)
def test_unlike_processors_share_the_least_of_them(triple, cpus, common):
    targets = [resolve_target(f"{triple}:{cpu}") for cpu in cpus]
    assert common_target(targets) == resolve_target(f"{triple}:{common}")
    with pytest.raises(ValueError, match="no code runs on both"):
        common_target([*targets, resolve_target("wasm32-wasi")])
