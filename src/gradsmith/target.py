"""Processors as plain data. Everything that the back end knows about a machine is here."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.hosts import system as host_system


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = ""
    vector_bytes: int = 16  # 0 where there are no vector registers
    registers: int = 16
    l2_bytes: int = 512 << 10  # the cache that a contraction's packed block should stay in
    pointer_bits: int = 64
    # The float dtypes for which each is an instruction. Without one, LLVM would call libm.
    fma: tuple[str, ...] = ("float32", "float64")
    rounding: tuple[str, ...] = ("float32", "float64")
    sqrt: tuple[str, ...] = ("float32", "float64")
    converts_float16: bool = False
    dots_bfloat16: bool = False  # whether to multiply bfloat16 two terms at a time
    abi: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def system(self) -> str:
        """One of linux, android, apple and windows, or empty for any other."""
        names = ("android", "linux", "apple", "windows")
        return next((name for name in names if name in self.triple), "")

    @property
    def hosted(self) -> bool:
        """Whether code runs under an operating system that loads it anywhere."""
        return bool(self.system)

    @property
    def has_avx512(self) -> bool:
        """Whether LLVM may use its instructions, on vectors of any size."""
        return self.architecture == "x86_64" and (
            self.vector_bytes == 64 or "+avx512f" in self.features.split(",")
        )

    @property
    def has_helium(self) -> bool:
        """Whether its vectors are those of Arm's M profile."""
        return self.architecture == "thumbv8.1m.main"

    def lanes(self, itemsize: int) -> int:
        return max(self.vector_bytes // itemsize, 1)


_SINGLE = ("float32",)
# The reported L2 sizes packed blocks. A larger one is often shared between cores.
_LEAST_L2_KIB, _MOST_L2_KIB = 256, 1024
_X86 = {
    "x86-64": Target("", "x86-64", fma=(), rounding=()),
    "x86-64-v2": Target("", "x86-64-v2", fma=()),
    "x86-64-v3": Target("", "x86-64-v3", vector_bytes=32, converts_float16=True),
    "x86-64-v4": Target(
        "", "x86-64-v4", vector_bytes=64, registers=32, l2_bytes=1 << 20, converts_float16=True
    ),
}
_X86_NAMES = {"baseline": "x86-64", "sse2": "x86-64", "avx2": "x86-64-v3", "avx512": "x86-64-v4"}
_X86_CPUS = {
    "x86-64-v2": "nehalem westmere sandybridge ivybridge silvermont goldmont tremont",
    "x86-64-v3": "haswell broadwell skylake alderlake raptorlake meteorlake znver1 znver2 znver3",
    "x86-64-v4": "skylake-avx512 cascadelake icelake-server sapphirerapids znver4 znver5",
}
# The feature that brings a bfloat16 dot product, with its vectors' bytes.
BFLOAT16_DOTS = {"x86_64": ("+avx512bf16", 64), "aarch64": ("+bf16", 16)}
_BFLOAT16_CPUS = ("sapphirerapids", "znver4", "znver5", "neoverse-n2", "neoverse-v1", "neoverse-v2")
_X86_NEEDS = {
    "x86-64-v4": "avx512f avx512bw avx512dq avx512vl avx512cd",
    "x86-64-v3": "avx2 fma f16c bmi bmi2 lzcnt movbe",
    "x86-64-v2": "sse4.2 popcnt",
    "x86-64": "",
}
_ARM_CPUS = (
    "generic cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a76 cortex-a78 "
    "neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1 apple-m2 apple-m3 apple-m4"
)
_NEON = Target("", "generic", "+neon", registers=32, converts_float16=True)
# NEON has no float64 here, and the oldest of these processors have no fused multiply-add.
_ARMV7 = Target(
    "", "generic", "+vfp3,+neon", l2_bytes=256 << 10, pointer_bits=32, fma=(), rounding=()
)
_ARMV7_FMA = replace(_ARMV7, features="+vfp4,+neon", fma=("float32", "float64"))
_ARMV7_FMA_CPUS = "cortex-a7 cortex-a15 cortex-a53 cortex-a72"
_RISCV = Target("", "generic-rv64", "+m,+a,+f,+d,+c", 0, 32, rounding=(), abi="lp64d")

# Microcontrollers. What they have no instruction for, the compiler's support library does.
_NO_FPU = Target(
    "", "", vector_bytes=0, l2_bytes=16 << 10, pointer_bits=32, fma=(), rounding=(), sqrt=()
)
_FPU = replace(_NO_FPU, fma=_SINGLE, sqrt=_SINGLE)
# A double-precision unit is optional in these, and this code runs on all of them.
_FPV5 = replace(_FPU, features="-fp64", rounding=_SINGLE)
_HELIUM = replace(_FPV5, vector_bytes=16, registers=8)
_RV32 = {
    "rv32imc": replace(_NO_FPU, cpu="generic-rv32", features="+m,+c", abi="ilp32"),
    "rv32imafc": replace(_FPU, cpu="generic-rv32", features="+m,+a,+f,+c", abi="ilp32f"),
}


def _named(base: Target, cpus: str) -> dict[str, Target]:
    return {cpu: replace(base, cpu=cpu) for cpu in cpus.split()}


# For each architecture: the systems that it may name, and its processors, the default first.
_UNIX = r"(unknown-|pc-)?linux(-gnu|-musl|-android\d*)?"
_VERSION = r"([1-9]\d?(\.\d\d?){0,2})?"
_APPLE = rf"apple-((darwin|macosx?){_VERSION}|ios{_VERSION}(-simulator)?)"
_WINDOWS = r"(pc-)?windows-(msvc|gnu)"
_SOFT_FLOAT, _HARD_FLOAT = r"(unknown-)?none-eabi", r"(unknown-)?none-eabihf"
_FAMILIES: dict[str, tuple[str, dict[str, Target]]] = {
    "x86_64": (
        f"{_UNIX}|{_APPLE}|{_WINDOWS}",
        _X86
        | {name: _X86[level] for name, level in _X86_NAMES.items()}
        | {c: replace(_X86[v], cpu=c) for v, cpus in _X86_CPUS.items() for c in cpus.split()},
    ),
    "aarch64": (f"{_UNIX}|{_APPLE}", _named(_NEON, _ARM_CPUS)),
    "armv7": (
        r"(unknown-)?linux-(gnueabihf|musleabihf|androideabi\d*)",
        _named(_ARMV7, "generic cortex-a8 cortex-a9") | _named(_ARMV7_FMA, _ARMV7_FMA_CPUS),
    ),
    "riscv64": (_UNIX, {"generic-rv64": _RISCV}),
    "riscv32": (r"(unknown-)?(none-)?elf", _RV32),
    "wasm32": (
        r"(unknown-)?(unknown|wasi|wasip1|emscripten)",
        {"generic": Target("", "generic", "+simd128", pointer_bits=32, fma=())},
    ),
    "thumbv6m": (_SOFT_FLOAT, _named(_NO_FPU, "cortex-m0plus cortex-m0")),
    "thumbv7m": (_SOFT_FLOAT, _named(_NO_FPU, "cortex-m3")),
    "thumbv7em": (_HARD_FLOAT, _named(_FPU, "cortex-m4") | _named(_FPV5, "cortex-m7")),
    "thumbv8m.main": (_HARD_FLOAT, _named(_FPV5, "cortex-m33")),
    "thumbv8.1m.main": (_HARD_FLOAT, _named(_HELIUM, "cortex-m55")),
}
# The processors whose names are enough to tell the triple.
_MICROCONTROLLERS = dict.fromkeys(_RV32, "riscv32-none-elf") | {
    cpu: f"{architecture}-none-eabi{'hf' if systems == _HARD_FLOAT else ''}"
    for architecture, (systems, cpus) in _FAMILIES.items()
    if systems in (_SOFT_FLOAT, _HARD_FLOAT)
    for cpu in cpus
}
_SPELLINGS = {"armv7a": "armv7", "arm64": "aarch64"}
# Apple's linker wants an object to state its platform, which LLVM does only if given a version.
# These are the first that ran on Apple silicon, the simulator included.
_APPLE_VERSIONS = {"darwin": "20", "macos": "11.0", "macosx": "11.0", "ios": "14.0"}
_HOSTS = {"linux": ("x86_64", "aarch64"), "apple": ("x86_64", "aarch64"), "windows": ("x86_64",)}


def resolve_target(target: str | Target) -> Target:
    """The target named "native" (or "llvm"), by a triple, by "triple:cpu" or by a known CPU.

    Only known names pass, because LLVM ends the process on some that it does not know.
    """
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        raise InvalidValueError(f"a target is named by a string, not {target!r}")
    if target in ("native", "llvm"):
        return host_target()
    target = target.replace("cortex-m0+", "cortex-m0plus")
    if target in _FAMILIES["x86_64"][1]:
        on_x86 = host_target().architecture == "x86_64"
        target = f"{host_target().triple if on_x86 else 'x86_64-linux-gnu'}:{target}"
    elif target in _MICROCONTROLLERS:
        target = f"{_MICROCONTROLLERS[target]}:{target}"
    triple, _, cpu = target.partition(":")
    architecture, _, system = triple.partition("-")
    systems, cpus = _FAMILIES.get(_SPELLINGS.get(architecture, architecture), ("", {}))
    if not cpus or not re.fullmatch(systems, system):
        raise InvalidValueError(
            f"unknown target {target!r}",
            hint="use native, x86_64-linux-gnu, x86_64-windows-msvc, aarch64-linux-gnu, "
            "aarch64-linux-android, armv7-linux-gnueabihf, armv7-linux-androideabi, "
            'arm64-apple-macos, arm64-apple-ios, riscv64-linux-gnu or wasm32-wasi, with ":cpu" '
            f"after it to name a processor; or one of {', '.join(_MICROCONTROLLERS)}",
        )
    if cpu and cpu not in cpus:
        raise InvalidValueError(f"unknown {architecture} processor {cpu!r}", hint=", ".join(cpus))
    if system.startswith("apple-"):
        triple = "-".join(part + _APPLE_VERSIONS.get(part, "") for part in triple.split("-"))
    elif not system.startswith(("unknown-", "pc-")):
        triple = f"{architecture}-{'pc' if 'windows' in system else 'unknown'}-{system}"
    found = replace(cpus[cpu] if cpu else next(iter(cpus.values())), triple=triple)
    return _with_dots(found) if cpu in _BFLOAT16_CPUS else found


def _with_dots(target: Target) -> Target:
    features = filter(None, (target.features, BFLOAT16_DOTS[target.architecture][0]))
    return replace(target, features=",".join(features), dots_bfloat16=True)


def _x86_level(features: str) -> str:
    present = set(features.split(","))
    return next(v for v, needs in _X86_NEEDS.items() if {f"+{f}" for f in needs.split()} <= present)


@cache
def host_target() -> Target:
    """This machine, by the features that it reports."""
    import llvmlite.binding as llvm

    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    host = Target(triple, cpu)
    if host.architecture not in _HOSTS.get(host.system, ()) or sys.maxsize < 1 << 32:
        raise UnsupportedError(
            f"gradsmith does not run on {triple}",
            hint="it needs a 64-bit Python on Linux or macOS (x86-64 or ARM), or an x86-64 Python "
            "on Windows; export_library on one of those builds for other machines",
        )
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not say; the processor's name then implies them
        features = ""
    if host.architecture == "x86_64":
        base = _X86[_x86_level(features)]
        has_dots = base.vector_bytes == 64 and "+avx512bf16" in features.split(",")
    else:
        base, has_dots = _NEON, cpu in _BFLOAT16_CPUS  # LLVM does not report it here
    l2_bytes = host_system.l2_bytes() or base.l2_bytes
    l2_bytes = min(max(l2_bytes, _LEAST_L2_KIB << 10), _MOST_L2_KIB << 10)
    found = replace(base, triple=triple, cpu=cpu, features=features, l2_bytes=l2_bytes)
    return _with_dots(found) if has_dots else found


def same_platform(a: Target, b: Target) -> bool:
    return (a.architecture, a.system) == (b.architecture, b.system)


def common_target(targets: Sequence[Target]) -> Target:
    """A target whose code runs wherever that of one of `targets` does."""
    first = targets[0]
    if not all(same_platform(first, each) for each in targets):
        triples = " and ".join(sorted({each.triple for each in targets}))
        raise InvalidValueError(f"no code runs on both {triples}", hint="use one kind of machine")
    l2_bytes = min(each.l2_bytes for each in targets)
    if len({(each.cpu, each.features) for each in targets}) == 1:
        return replace(first, l2_bytes=l2_bytes)
    base = _NEON if first.architecture == "aarch64" else replace(first, cpu="", features="")
    if first.architecture == "x86_64":
        levels = {(each.vector_bytes, each.rounding): each for each in _X86.values()}
        base = levels[min((each.vector_bytes, each.rounding) for each in targets)]
    return replace(base, triple=first.triple, l2_bytes=l2_bytes)


def runs_here(target: Target) -> bool:
    """Whether this process can execute code for `target`."""
    host = host_target()
    if not same_platform(target, host):
        return False
    if (target.cpu, target.features) == (host.cpu, host.features):
        return True
    if target.cpu in _X86:
        return list(_X86).index(target.cpu) <= list(_X86).index(_x86_level(host.features))
    return target.cpu in ("generic", host.cpu)
