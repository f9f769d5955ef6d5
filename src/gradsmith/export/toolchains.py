"""How the exported example is built and run for each target, by its Makefile."""

from typing import NamedTuple

from gradsmith.target import Target, host_target, same_platform


class Toolchain(NamedTuple):
    variables: str  # lines of the Makefile
    helpers: tuple[str, ...] = ()  # the templates that the example needs besides


class _Board(NamedTuple):
    """A board that QEMU emulates."""

    machine: str
    unit: str  # GCC's name for the FPU, if there is one
    vectors: int = 0  # where the processor looks for its vector table
    program: int = 0x8000  # in RAM, since nothing copies the program's data there


# The micro:bit is QEMU's only ARMv6-M board, and the example's heap needs more than its 16 KB.
_MICROBIT = _Board("microbit -global nrf51-soc.sram-size=0x1000000", "", program=0x20000000)
_BOARDS = {
    "cortex-m0": _MICROBIT,
    "cortex-m0plus": _MICROBIT,
    "cortex-m3": _Board("mps2-an385", ""),
    "cortex-m4": _Board("mps2-an386", "fpv4-sp-d16"),
    "cortex-m7": _Board("mps2-an500", "fpv5-sp-d16"),
    "cortex-m33": _Board("mps2-an505", "fpv5-sp-d16", 0x10000000, 0x10008000),
    "cortex-m55": _Board("mps3-an547", "auto"),
}
_HEADLESS = "-display none -monitor none -serial none"
# Picolibc's linker script takes its memory from these. QEMU's virt board has RAM at 0x80000000.
_VIRT = {"flash": 0x80000000, "flash_size": 16 << 20, "ram": 0x81000000, "ram_size": 64 << 20}
_VIRT |= {"stack_size": 64 << 10}


def toolchain(target: Target) -> Toolchain:
    if target.architecture == "wasm32":
        variables = "CC = clang --target=wasm32-wasi\nRUN = node --no-warnings run.mjs"
        return Toolchain(variables, ("run.mjs",))
    if target.cpu in _BOARDS:
        return Toolchain(_cortex_m(target.cpu), ("startup.c",))
    if target.architecture == "riscv32":
        return Toolchain(_riscv32(target))
    lines = ["EXE = .exe"] if target.system == "windows" else []
    if not same_platform(target, host_target()):
        lines.append(f"# Away from the device: make {_cross_variables(target)}")
    return Toolchain("\n".join([*lines, "RUN ="]))


def _cortex_m(cpu: str) -> str:
    board = _BOARDS[cpu]
    floats = f"hard -mfpu={board.unit}" if board.unit else "soft"
    return (
        f"CC = arm-none-eabi-gcc -mcpu={cpu} -mthumb -mfloat-abi={floats}\n"
        f"LDFLAGS = --specs=rdimon.specs -Wl,--section-start=.vectors={board.vectors:#x}"
        f",-Ttext-segment={board.program:#x}\n"
        f"RUN = qemu-system-arm -M {board.machine} {_HEADLESS} -semihosting -kernel"
    )


def _riscv32(target: Target) -> str:
    extensions = target.features.replace("+", "").replace(",", "")
    memory = "".join(f",--defsym=__{name}={value:#x}" for name, value in _VIRT.items())
    return (
        f"CC = riscv64-unknown-elf-gcc -march=rv32i{extensions} -mabi={target.abi} "
        "--specs=picolibc.specs\n"
        f"LDFLAGS = --oslib=semihost --crt0=semihost -Wl{memory}\n"
        f"RUN = qemu-system-riscv32 -M virt -bios none {_HEADLESS} -chardev stdio,id=console "
        "-semihosting-config enable=on,chardev=console -kernel"
    )


def _cross_variables(target: Target) -> str:
    if target.system == "windows":
        return "CC=x86_64-w64-mingw32-gcc RUN=wine"
    if target.system == "linux":
        name, abi = target.architecture.removesuffix("a").removesuffix("v7"), "gnu"
        abi += "eabihf" * (name == "arm")
        return f"CC={name}-linux-{abi}-gcc LDFLAGS=-static RUN=qemu-{name}"
    return f'example CC="clang --target={target.triple} --sysroot=SDK"'
