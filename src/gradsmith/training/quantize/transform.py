"""The pass that stores a backbone's frozen weights in eight or four bits."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir import Expr, Function, IRModule, Var, Weight, rewrite
from gradsmith.names import matching, suggestion
from gradsmith.ops.primitives.quantized import GROUP
from gradsmith.ops.strided import VIEWS
from gradsmith.training.lora import SUFFIXES
from gradsmith.training.quantize.cache import quantized
from gradsmith.training.quantize.choice import is_matrix, usual_formats
from gradsmith.training.quantize.encoder import Encoding, format_named
from gradsmith.training.quantize.weights import PARTS, SCALES, in_parts, quantized_in


class Quantize:
    """Store weights as "int8" or "int4" codes, with a scale for every 32 along a row.

    By default it takes the matrices of products and the embedding tables, and under "int4" the
    tables and the output layer keep eight bits. `patterns` name weights, or layers that have a
    `.weight`, which then all get the format. Where a choice has frozen weights in it, only those
    are taken. A quantized weight is frozen, and is expanded only where it is read.
    """

    def __init__(self, format: str, patterns: str | Iterable[str] | None = None) -> None:
        self._format = format_named(format)
        self._patterns: Any = patterns
        if patterns is not None:
            several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
            self._patterns = tuple(patterns) if several else (patterns,)

    def __call__(self, mod: IRModule) -> IRModule:
        if not isinstance(mod, IRModule) or not {"param_num", "state_num"} <= mod.attrs.keys():
            raise InvalidTypeError(
                "Quantize takes a module with a backbone, param_num and state_num"
            )
        if "input_num" in mod.attrs:
            raise InvalidValueError("Quantize comes before SetupTrainer")
        variables, result = mod.graph("backbone")
        end = len(variables) - mod.attrs["state_num"]
        # A view must stay a view of its base, scales are small already, and adapters train.
        barred = {name for view in mod.attrs.get(VIEWS, ()) for name in view[:2]}
        barred |= {name + SCALES for name in quantized_in([result])}
        barred |= {name for name in mod.weights if name.endswith(SUFFIXES)}
        matrices = {
            var.name_hint: var
            for var in variables[end - mod.attrs["param_num"] : end]
            if is_matrix(var) and var.name_hint in mod.weights and var.name_hint not in barred
        }
        if not (formats := self._chosen(mod, matrices, result)):
            raise InvalidValueError(
                "the backbone has no weight to quantize",
                hint=f"one needs values, rows of {GROUP} or more, and a product or an embedding "
                "that reads it",
            )
        arrays = quantized({n: (mod.weights[n].array, format_) for n, format_ in formats.items()})

        arguments: list[Var] = []
        images: dict[Expr, Expr] = {}
        weights = {name: weight for name, weight in mod.weights.items() if name not in arrays}
        for var in variables:
            if (name := var.name_hint) not in arrays or var is not matrices[name]:
                arguments.append(var)
                continue
            parts, images[var] = in_parts(var, arrays[name])
            arguments += parts
            for part, array in zip(PARTS, arrays[name], strict=True):
                if name + part in weights:
                    raise InvalidValueError(f"quantizing {name} needs the name {name + part}")
                aliases = tuple(alias + part for alias in mod.weights[name].aliases)
                weights[name + part] = Weight(array, "frozen", aliases)
        result = rewrite(result, replace=images)
        backbone = Function(arguments, result, attrs=mod["backbone"].attrs, name="backbone")
        attrs = {**mod.attrs, "param_num": mod.attrs["param_num"] + len(arrays)}
        return IRModule({**mod.functions, "backbone": backbone}, attrs, weights)

    def _chosen(
        self, mod: IRModule, matrices: Mapping[str, Var], result: Expr
    ) -> dict[str, Encoding]:
        def frozen_first(names: list[str]) -> list[str]:
            return [name for name in names if mod.weights[name].role == "frozen"] or names

        usual = usual_formats(result, matrices.values(), self._format)
        if self._patterns is None:
            names = frozen_first([var.name_hint for var in usual])
            return {name: usual[matrices[name]] for name in names}
        aliases = {name: mod.weights[name].aliases for name in matrices}
        chosen: set[str] = set()
        for pattern in self._patterns:
            found = [*matching(pattern, aliases), *matching(f"{pattern}.weight", aliases)]
            if not found:
                raise InvalidValueError(
                    f"{pattern!r} matches no floating weight with rows of {GROUP} or more",
                    hint=suggestion(pattern, matrices),
                )
            # Masks and other constant tables are frozen weights too: a broad pattern spares them.
            chosen.update(frozen_first([n for n in found if matrices[n] in usual] or found))
        return {name: self._format for name in matrices if name in chosen}
