import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradsmith as gs
from gradsmith.codegen.objects import emit_object
from gradsmith.driver.pipeline import CompileOptions, lower, module_text
from gradsmith.ir.routine import Routine
from gradsmith.runtime.loader import load
from gradsmith.runtime.threads.pool import pool_text
from gradsmith.target import host_target, resolve_target
from tests.export.devices import run
from tests.ops.running import tensor

# A hole above a large mapping has room for the code, but not for the constants.
BESIDE_A_LARGE_MAPPING = '''
import ctypes, mmap
from gradsmith.codegen.objects import emit_object
from gradsmith.runtime.loader import load
from gradsmith.target import host_target

text = f"""target triple = "{host_target().triple}"
@table = private constant {{ i64, [{8 << 20} x i8] }} {{ i64 42, [{8 << 20} x i8] zeroinitializer }}
define i64 @read(i64 %index) {{
  %at = getelementptr i64, ptr @table, i64 %index
  %value = load volatile i64, ptr %at
  ret i64 %value
}}"""
code = emit_object(text, host_target())
reserve = lambda nbytes: mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
taken = [reserve(1 << 20) for _ in range(256)]
large = reserve(5 << 30)
taken[0].close()
libraries = [load(code, ["read"]) for _ in range(2)]
print([ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(each["read"])(0) for each in libraries])
'''


@pytest.mark.posix
def test_code_finds_its_constants_beside_a_large_mapping():
    command = [sys.executable, "-c", BESIDE_A_LARGE_MAPPING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[42, 42]\n", done.stderr


LARGE_FRAME = """
define i64 @deep(i64 %value) {
  %frame = alloca [40000 x i64]
  store volatile i64 %value, ptr %frame
  %loaded = load volatile i64, ptr %frame
  %far = getelementptr i64, ptr %frame, i64 %loaded
  store volatile i64 %value, ptr %far
  ret i64 %loaded
}"""


def test_a_large_frame_grows_a_new_threads_stack():
    library = load(emit_object(LARGE_FRAME, host_target()), ["deep"])
    with ThreadPoolExecutor(1) as thread:
        deep = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["deep"])
        assert thread.submit(deep, 7).result() == 7


@pytest.mark.parametrize(
    "name", ["x86_64-linux-gnu", "aarch64-linux-gnu", "arm64-apple-macos", "x86_64-windows-msvc"]
)
def test_code_names_nothing_outside_itself(name, tmp_path):
    if "windows" in name and host_target().architecture != "x86_64":
        pytest.skip("only an x86-64 host assembles the stack probe")
    x, target = tensor("n", 40, dtype="float16"), resolve_target(name)
    y = gs.op.round(gs.op.nn.gelu(x @ gs.op.permute_dims(x))) % 3
    graph = gs.Function([x], [y, gs.op.zeros((4096,)), x.astype("bfloat16")]).graph()
    step = module_text(lower(Routine(graph), CompileOptions(target)), target)
    for text in (str(step), pool_text(target), LARGE_FRAME):
        (tmp_path / "code.o").write_bytes(emit_object(text, target))
        assert run("llvm-nm", "--undefined-only", "code.o", folder=tmp_path) == ""
