"""`gradsmith finetune`: supervised fine-tuning of a language model, with LoRA."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from gradsmith.cli import options as opt
from gradsmith.cli.output import as_lines, is_given, print_result

Bits = StrEnum("Bits", "none int8 int4")


def finetune(
    context: Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A folder, or a model's name on the Hugging Face Hub.")
    ],
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help='JSON Lines with "text", with "prompt" and "completion", or with "messages"; or '
            "a .txt file.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The folder for the adapter and the checkpoint.")
    ] = Path("adapter"),
    resume: Annotated[
        bool, Option("--resume", help="Carry on from the checkpoint, with its run's options.")
    ] = False,
    quantize: Annotated[Bits, Option(help="How to store the base model's weights.")] = Bits.none,
    epochs: Annotated[int, Option(min=1, help="Passes over the data.")] = 1,
    batch_size: Annotated[int, Option(min=1, help="Examples in a batch.")] = 4,
    accumulate: opt.Accumulate = 1,
    lr: Annotated[float, Option(help="The highest learning rate.")] = 2e-4,
    rank: Annotated[int, Option(min=1, help="Of the adapters.")] = 8,
    alpha: Annotated[float | None, Option(help="Their scale: by default twice the rank.")] = None,
    layers: Annotated[
        list[str] | None,
        Option(
            "--layer",
            metavar="PATTERN",
            help="Adapt the layers that match, not every linear one. It may be repeated.",
        ),
    ] = None,
    max_length: Annotated[int, Option(min=2, help="The most tokens of an example.")] = 512,
    validation: Annotated[
        Path | None, Option(help="Held-out examples, in place of a share of DATA.")
    ] = None,
    holdout: Annotated[
        float, Option(min=0, max=0.9, help="The share of DATA to hold out, if any.")
    ] = 0.05,
    seed: Annotated[int, Option(min=0, help="Of the adapters, dropout and shuffling.")] = 0,
    memory_limit: Annotated[
        int | None, Option(min=1, metavar="MB", help="For the weights and a step's activations.")
    ] = None,
    save_every: Annotated[int, Option(min=1, help="Batches between checkpoints.")] = 50,
    sample_tokens: Annotated[
        int, Option(min=0, help="The length of the sample at the end. 0 leaves it out.")
    ] = 48,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    force: opt.Force = False,
    as_json: opt.Json = False,
) -> None:
    """Tune a language model on examples, and save an adapter that PEFT loads."""
    from gradsmith.cli.finetune.recipe import Recipe, check_folder, resumed
    from gradsmith.cli.finetune.records import read_records

    recipe = Recipe(
        str(quantize), epochs, batch_size, accumulate, lr, rank, alpha, layers or None, max_length,
        str(validation.absolute()) if validation else None, holdout, seed,
    )  # fmt: skip
    check_folder(output, resume, force)
    if resume:
        recipe = resumed(output, recipe, [x for x in Recipe._fields if is_given(context, x)])
    # Before the libraries are imported, which takes seconds.
    records = read_records(data)
    held_out = read_records(Path(recipe.validation)) if recipe.validation else None

    from gradsmith.frontends.extras import require_extra

    require_extra("transformers", "Hugging Face")
    from gradsmith.cli.finetune.run import Run

    run = Run(model, recipe, output, quiet)
    try:
        result = run.train(records, held_out, resume, memory_limit, save_every)
    except KeyboardInterrupt:
        print("gradsmith: interrupted; --resume carries on from any checkpoint", file=sys.stderr)
        raise Exit(130) from None
    if sample_tokens:
        result |= run.sample(sample_tokens)
    shown = {name: repr(x) if name in ("prompt", "sample") else x for name, x in result.items()}
    print_result(as_json, result, as_lines(shown))
