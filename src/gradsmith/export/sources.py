"""The library's text files: its header, and an example with what builds and runs it."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template

from gradsmith.codegen.abi import MOST_WORKERS
from gradsmith.export.model import Model, PublicCall
from gradsmith.export.names import identifiers, quoted
from gradsmith.export.sizes import at_point, example_dims
from gradsmith.export.stamps import stamped, state_stamp
from gradsmith.export.status import Status
from gradsmith.export.toolchains import toolchain
from gradsmith.ir.dims import Atom, Dim, Symbol, substitute, symbol
from gradsmith.ir.dtypes import HALVES
from gradsmith.ir.types import TensorType
from gradsmith.lower.tensors import ALIGNMENT
from gradsmith.target import Target

_C_TYPES = {
    "float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t",
    "uint8": "uint8_t", "int8": "int8_t", "int32": "int32_t", "int64": "int64_t", "bool": "uint8_t",
}  # fmt: skip
_RATE = """/* The learning rate, which must be finite and at least 0. */
int {0}_get_lr(const {0}_context *context, double *lr);
int {0}_set_lr(const {0}_context *context, double lr);

"""


def _purpose(call: PublicCall) -> str:
    if call.name == "train_step" and call.gives_loss:
        return "Trains on one batch. On success, `loss` (unless NULL) gets its loss."
    if call.name == "train_step":
        return "Takes the step. On success, the outputs hold what it returns, in order."
    work = "The loss of one batch" if call.gives_loss else "Runs the model"
    if call.routine.writes:
        return f"{work} in inference mode. It advances the state's noise and buffers."
    return f"{work} in inference mode. The state does not change."


class Sources:
    def __init__(
        self, model: Model, calls: Sequence[PublicCall], target: Target, name: str
    ) -> None:
        self.model, self.calls, self.target, self.name = model, calls, target, name
        symbols = model.train.symbols
        self.fields = dict(zip(symbols, identifiers(s.name for s in symbols), strict=True))

    def _fill(self, template: str, **values: object) -> str:
        text = files(__package__).joinpath("templates", f"{template}.in").read_text()
        common = {"name": self.name, "NAME": self.name.upper(), "triple": self.target.triple}
        return Template(text).substitute(common, **values)

    def _spelled(self, type_: TensorType) -> str:
        renamed: dict[Atom, Dim] = {old: symbol(new) for old, new in self.fields.items()}
        shape = ", ".join(str(substitute(size, renamed)) for size in type_.shape)
        return f"{type_.dtype}[{shape}]"

    def header(
        self, max_dims: Mapping[Symbol, int], max_scratch: int | None, state: bytearray
    ) -> str:
        model, upper = self.model, self.name.upper()
        limits = [
            f"#define {upper}_MAX_DIM_{self.fields[s].upper()} {n}" for s, n in max_dims.items()
        ]
        if max_scratch is not None:
            limits.append("/* Enough for one worker, with any dimensions up to the greatest. */")
            limits.append(f"#define {upper}_MAX_SCRATCH_BYTES {max_scratch}")
        statuses = (
            f"    {upper}_{status.name} = {status.value}{',' if status != max(Status) else ''}"
            f" /* {status.meaning} */"
            for status in Status
        )
        fields = [
            f"    size_t {field};" + ("" if field == s.name else f" /* {quoted(s.name)} */")
            for s, field in self.fields.items()
        ]
        slots = model.memory.layout.slots
        weights = (
            f" *   {' or '.join(map(quoted, (slot, *aliases)))}: {self._spelled(slots[slot].type)}"
            + (", frozen" if slots[slot].frozen else "")
            for slot, aliases in model.weights.items()
        )
        return self._fill(
            "model.h",
            cpu=self.target.cpu,
            optimizer=quoted(model.optimizer),
            alignment=ALIGNMENT,
            most_workers=MOST_WORKERS,
            state_bytes=model.state_bytes,
            frozen_bytes=model.frozen_bytes,
            file_bytes=model.file_bytes,
            limits="".join(f"{line}\n" for line in limits),
            statuses="\n".join(statuses),
            fields="\n".join(fields) or "    size_t unused; /* every size is fixed: pass NULL */",
            weights="\n".join(weights),
            state_stamp=state_stamp(state),
            weight_count=len(model.changing_weights),
            calls="\n\n".join(f"/* {_purpose(x)} */\n{self._prototype(x)}" for x in self.calls),
            rate=_RATE.format(self.name) if model.lr else "",
        )

    def _prototype(self, call: PublicCall) -> str:
        own = [f"{self.name}_{kind}" for kind in ("context", "dims")]
        names = identifiers((port.name for port in call.ports), ["context", "dims", "loss", *own])
        lines = [f"    const {own[0]} *context, const {own[1]} *dims"]
        for name, (_, type_, written) in zip(names, call.ports, strict=True):
            pointer = f"{'' if written else 'const '}{_C_TYPES[type_.dtype]} *{name}"
            lines.append(f"    {pointer} /* {self._spelled(type_)} */, size_t {name}_bytes")
        if call.gives_loss:
            lines.append("    double *loss")
        return f"int {self.name}_{call.name}(\n" + ",\n".join(lines) + ");"

    def example(self, max_dims: Mapping[Symbol, int]) -> dict[str, str]:
        """The example's files by name."""
        train = self.calls[0]
        dims = example_dims(train, max_dims)
        sizes, setup, arguments = at_point(train, dims), [], ["&context, &dims"]
        shown = [("loss", "loss")] if train.gives_loss else []
        for number, port in enumerate(train.ports):
            array, type_ = f"array{number}", _C_TYPES[port.type.dtype]
            setup += [
                f"    /* {quoted(port.name)}: {self._spelled(port.type)} */",
                f"    size_t {array}_count = {max(sizes.of(port.type.size)[0], 0)};",
                f"    {type_} *{array} = ({type_} *)allocate({array}_count * sizeof *{array});",
            ]
            value = {"float": "noise()", "double": "noise()", "uint8_t": "1"}.get(type_, "0")
            setup.append(f"    for (size_t i = 0; i < {array}_count; i++) {array}[i] = {value};")
            arguments.append(f"{array}, {array}_count * sizeof *{array}")
            if port.written and port.type.size == 1 and port.type.dtype not in HALVES:
                shown.append((port.name, f"(double)*{array}"))
        arguments += ["&loss"] * train.gives_loss
        labels, values = (f" {x} %.6g" for x, _ in shown), (f", {x}" for _, x in shown)
        texts = {
            "example.c": self._fill(
                "example.c",
                dims=", ".join(f".{self.fields[s]} = {n}" for s, n in dims.items()) or "0",
                setup="\n".join(setup),
                locals="        double loss;\n" * train.gives_loss,
                arguments=",\n".join(f"            {each}" for each in arguments),
                report=f'        printf("step %d:{"".join(labels)}\\n", step{"".join(values)});',
                blocks=len(train.ports) + 5,
            )
        }
        tools, helpers = toolchain(self.target)
        texts |= {helper: self._fill(helper) for helper in (*helpers, "CMakeLists.txt")}
        sources = " ".join(name for name in texts if name.endswith(".c"))
        texts["Makefile"] = self._fill("Makefile", tools=tools, sources=sources)
        return {file: stamped(file, text) for file, text in texts.items()}
