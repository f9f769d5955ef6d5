"""Exported objects in the hands of other people's build tools."""

import struct

import pytest

from tests.export.devices import require, run
from tests.training.models import classifier

LC_BUILD_VERSION = 0x32


def load_commands(code):
    count, at = struct.unpack_from("<I", code, 16)[0], 32
    for _ in range(count):
        kind, size = struct.unpack_from("<II", code, at)
        yield kind, code[at + 8 : at + size]
        at += size


@pytest.mark.parametrize(
    ("target", "platform", "version"),
    [
        ("arm64-apple-macos", 1, 0x0B0000),
        ("arm64-apple-ios", 2, 0x0E0000),
        ("arm64-apple-ios16.4-simulator", 7, 0x100400),
    ],
)
def test_an_apple_object_states_its_platform(target, platform, version, tmp_path):
    classifier().export_library(tmp_path, target)
    commands = dict(load_commands((tmp_path / "model.o").read_bytes()))
    assert struct.unpack_from("<II", commands[LC_BUILD_VERSION]) == (platform, version)


@pytest.mark.slow
def test_cmake_takes_two_libraries_as_subdirectories(tmp_path):
    require("cmake", "g++")
    trainer = classifier()
    trainer.export_library(tmp_path / "première lib")
    trainer.export_library(tmp_path / "second", name="test")  # a name that CMake keeps for itself
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app CXX)\n"
        'add_subdirectory("première lib")\nadd_subdirectory(second)\nadd_executable(app app.cpp)\n'
        "target_link_libraries(app PRIVATE gradsmith::model gradsmith::test)\n",
        encoding="utf-8",
    )
    (tmp_path / "app.cpp").write_text(
        '#include <cstdio>\n#include "model.h"\n#include "test.h"\nint main() {\n'
        'std::printf("%zu %zu", model_weight_bytes("a.bias"), test_weight_bytes("b.weight")); }\n'
    )
    run("cmake", "-S", ".", "-B", "build", folder=tmp_path)
    run("cmake", "--build", "build", "--clean-first", folder=tmp_path)
    assert run(str(tmp_path / "build" / "app")) == f"{6 * 4} {6 * 3 * 4}"
