"""Has LLVM take this machine for a Mac, so that all compiled code is Mach-O with Apple's ABI."""

import sys
from importlib.machinery import PathFinder


class _Finder:
    """It waits for the import, since some tests check that LLVM is not loaded early."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "llvmlite.binding":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            module.get_process_triple = lambda: "arm64-apple-darwin23.0.0"

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder)
