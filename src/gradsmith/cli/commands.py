"""The subcommands. Each imports what it needs as it runs, so that --help is quick."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option, Typer

import gradsmith as gs
from gradsmith.cli import options as opt
from gradsmith.cli.finetune import finetune
from gradsmith.cli.output import as_lines, is_given, plain_warnings, print_result
from gradsmith.errors import InvalidValueError
from gradsmith.files import writable

app = Typer(
    help="Train, evaluate, inspect and export models with one compiled native step.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradsmith {gs.__version__}")
        raise Exit


@app.callback()
def _before(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    context: Context,
    model: opt.Model,
    data: opt.Data,
    output: Annotated[
        Path, Option("--output", "-o", help="The checkpoint, saved every epoch and on any stop.")
    ] = Path("checkpoint.safetensors"),
    resume: Annotated[
        bool, Option("--resume", help="Carry on from the checkpoint, up to --epochs in all.")
    ] = False,
    epochs: Annotated[int, Option(min=1, help="Passes over the data.")] = 1,
    batch_size: opt.BatchSize = None,
    loss: opt.LossName = "cross_entropy",
    class_axis: opt.ClassAxis = None,
    optimizer: opt.OptimizerOption = opt.OptimizerName.adam,
    lr: opt.Rate = None,
    weight_decay: opt.WeightDecay = None,
    schedule: Annotated[opt.Decay, Option(help="How the rate falls to 0.")] = opt.Decay.constant,
    warmup: Annotated[int, Option(min=0, help="Steps over which the rate rises from 0.")] = 0,
    clip_norm: opt.ClipNorm = None,
    accumulate: opt.Accumulate = 1,
    trainable: opt.Trainable = None,
    precision: opt.PrecisionOption = opt.Precision.float32,
    validation: Annotated[
        list[Path] | None,
        Option(help="A file of held-out data. Repeat it for each file."),
    ] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after so many epochs without a lower loss.")
    ] = None,
    shuffle: Annotated[bool, Option(help="Take the rows in a new order every epoch.")] = True,
    drop_last: Annotated[
        bool, Option("--drop-last", help="Leave out a last batch that is short.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="Of missing weights, dropout and shuffling.")] = 0,
    weights: opt.Weights = None,
    inputs: opt.Inputs = None,
    targets: opt.Targets = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    force: opt.Force = False,
    as_json: opt.Json = False,
) -> None:
    """Train a model and save a checkpoint."""
    from gradsmith.cli.jobs import Job, Rates, stored_rates

    sources = [*data, *(validation or [])]
    _check_output(output, force or resume, model, sources, "--resume to carry on, or ")
    job = Job(
        model, loss, class_axis, weights, data, inputs, targets, optimizer, lr, weight_decay,
        trainable=trainable or None, clip_norm=clip_norm, accumulate=accumulate,
        precision=str(precision), seed=seed,
    )  # fmt: skip
    trainer = job.trainer
    if resume:
        job.resume(output, lr=lr, weight_decay=weight_decay, clip_norm=clip_norm)
    arrays = job.read(data)  # by the columns of the run that is resumed
    chosen: dict[str, Any] = {"lr": lr, "schedule": str(schedule), "warmup": warmup}
    given = {name: value for name, value in chosen.items() if is_given(context, name)}
    if given:
        rates = (resume and stored_rates(output)) or Rates(opt.USUAL_LR)
        steps = job.epoch_steps(job.batches(arrays, batch_size, drop_last), accumulate)
        trainer.lr = rates._replace(**given).over(epochs * steps)
    elif trainer.steps and not trainer.lr:
        print("gradsmith: the run's rate is 0 by now; --lr starts a schedule over all the --epochs",
              file=sys.stderr)  # fmt: skip
    try:
        with plain_warnings():
            history = trainer.fit(
                *arrays, epochs=epochs, batch_size=batch_size, shuffle=shuffle, patience=patience,
                validation=job.read(validation) if validation else None, checkpoint=output,
                progress=not quiet, drop_last=drop_last, overwrite=force,
            )  # fmt: skip
    except KeyboardInterrupt:
        print(f"gradsmith: interrupted; --resume carries on from {output}", file=sys.stderr)
        raise Exit(130) from None
    last = {name: values[-1] for name, values in history.items()}
    result = {"checkpoint": str(output), "epochs": history.epochs, "steps": trainer.steps, **last}
    print_result(as_json, result | {"history": dict(history)}, as_lines(result))


app.command()(finetune)


@app.command("eval")
def evaluate(
    model: opt.Model,
    data: opt.Data,
    weights: opt.Weights = None,
    loss: opt.LossName = "cross_entropy",
    class_axis: opt.ClassAxis = None,
    batch_size: opt.BatchSize = None,
    inputs: opt.Inputs = None,
    targets: opt.Targets = None,
    as_json: opt.Json = False,
) -> None:
    """Print a model's loss and accuracy over a data set."""
    from gradsmith.cli.jobs import Job, read_trained

    module = read_trained(model, weights)
    job = Job(module, loss, class_axis, weights, data, inputs, targets, "sgd", 0, trainable="*")
    result = job.trainer.evaluate(*job.read(data), batch_size=batch_size)
    print_result(as_json, result, as_lines(result))


@app.command()
def predict(
    model: opt.Model,
    data: opt.Data,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="An .npy, .npz or .safetensors file, in place of printing."),
    ] = None,
    weights: opt.Weights = None,
    batch_size: opt.BatchSize = None,
    inputs: opt.Inputs = None,
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="KEY", help="A table's column to leave out of the inputs."),
    ] = None,
    force: opt.Force = False,
    as_json: opt.Json = False,
) -> None:
    """Run a model in inference mode."""
    from gradsmith.cli.data import check_suffix, write_arrays
    from gradsmith.cli.jobs import predictions

    if output:
        check_suffix(output)
        _check_output(output, force, model, [*data, weights])
    arrays = predictions(model, weights, data, inputs or (), targets or (), batch_size)
    if output:
        write_arrays(output, arrays)
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        print_result(as_json, {"output": str(output), "shapes": shapes}, f"wrote {output}")
    else:
        lists = {name: array.reshape(array.shape or 1).tolist() for name, array in arrays.items()}
        rows = (row for name in lists for row in [f"# {name}", *map(str, lists[name])])
        print_result(as_json, lists, "\n".join(rows))


@app.command()
def show(
    model: opt.Model,
    script: Annotated[bool, Option("--script", help="Print the model as a script.")] = False,
    graphviz: Annotated[bool, Option("--graphviz", help="Print it as Graphviz text.")] = False,
    as_json: opt.Json = False,
) -> None:
    """Print a model's inputs, outputs and weights."""
    from gradsmith.cli.jobs import describe
    from gradsmith.cli.models import read_model
    from gradsmith.script.graphviz import to_graphviz

    if script and graphviz:
        raise InvalidValueError("choose one of --script and --graphviz")
    module = read_model(model)
    if script or graphviz:
        text = module.script() if script else to_graphviz(module)
        print_result(as_json, {"script" if script else "graphviz": text}, text.rstrip("\n"))
    else:
        print_result(as_json, *describe(module))


@app.command()
def profile(
    model: opt.Model,
    data: opt.Data,
    batch_size: opt.BatchSize = None,
    loss: opt.LossName = "cross_entropy",
    class_axis: opt.ClassAxis = None,
    optimizer: opt.OptimizerOption = opt.OptimizerName.adam,
    trainable: opt.Trainable = None,
    precision: opt.PrecisionOption = opt.Precision.float32,
    trace: Annotated[Path | None, Option(help="Also write a Chrome trace to this file.")] = None,
    dump: Annotated[
        Path | None, Option(help="Also write each stage of compiling into this folder.")
    ] = None,
    weights: opt.Weights = None,
    inputs: opt.Inputs = None,
    targets: opt.Targets = None,
    force: opt.Force = False,
    as_json: opt.Json = False,
) -> None:
    """Time each kernel of a training step on the first batch."""
    from gradsmith.cli.jobs import Job

    if trace:
        _check_output(trace, force, model, [*data, weights])
    if dump:
        _check_folder(dump, force)
    job = Job(
        model, loss, class_axis, weights, data, inputs, targets, optimizer,
        trainable=trainable or None, precision=str(precision),
    )  # fmt: skip
    report = job.trainer.profile(*job.first_batch(job.read(data), batch_size))
    if trace:
        report.save_trace(trace)
    if dump:
        job.trainer.dump(dump)
    print_result(as_json, {"seconds": report.seconds, "kernels": report.rows()}, str(report))


@app.command()
def export(
    model: opt.Model,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the library's files.")],
    target: Annotated[
        str, Option(help="The machine: native, an LLVM triple, or triple:cpu.")
    ] = "native",
    name: Annotated[str, Option(help="Of the files, and the prefix of the functions.")] = "model",
    max_dim: Annotated[
        list[str] | None,
        Option(metavar="NAME=SIZE", help="A dimension's greatest size. Repeat it for each."),
    ] = None,
    loss: opt.LossName = "cross_entropy",
    class_axis: opt.ClassAxis = None,
    optimizer: opt.OptimizerOption = opt.OptimizerName.adam,
    lr: opt.Rate = None,
    weight_decay: opt.WeightDecay = None,
    clip_norm: opt.ClipNorm = None,
    accumulate: opt.Accumulate = 1,
    trainable: opt.Trainable = None,
    precision: opt.PrecisionOption = opt.Precision.float32,
    seed: Annotated[int, Option(min=0, help="Of missing weights and dropout.")] = 0,
    weights: opt.Weights = None,
    resume: Annotated[
        Path | None,
        Option(help="A checkpoint or a library's state to carry on from, optimizer included."),
    ] = None,
    force: opt.Force = False,
    as_json: opt.Json = False,
) -> None:
    """Write the training step as a C library, with its state and an example."""
    from gradsmith.cli.jobs import Job, named_sizes

    max_dims = named_sizes(max_dim) if max_dim else None
    _check_folder(output, force)
    if (state := output / f"{name}.state").exists():
        _check_output(state, force, model, [weights, resume])
    job = Job(
        model, loss, class_axis, weights, optimizer=optimizer, lr=lr, weight_decay=weight_decay,
        trainable=trainable or None, clip_norm=clip_norm, accumulate=accumulate,
        precision=str(precision), seed=seed,
    )  # fmt: skip
    if resume:
        job.resume(resume, lr=lr, weight_decay=weight_decay, clip_norm=clip_norm)
    with plain_warnings():
        job.trainer.export_library(output, target, name, max_dims)
    print_result(
        as_json, {"output": str(output), "target": target, "name": name}, f"wrote {output}"
    )


def _check_folder(path: Path, replace: bool) -> None:
    if path.is_dir() and any(path.iterdir()) and not replace:
        raise InvalidValueError(f"{path} is not empty", hint="pass --force to write into it")


def _check_output(
    path: Path, replace: bool, model: Path, sources: Sequence[Path | None], other: str = ""
) -> None:
    from gradsmith.training.files.modules import weights_beside

    writable(path)
    inputs = [each for each in (model, weights_beside(model), *sources) if each and each.exists()]
    if path.exists() and any(map(path.samefile, inputs)):
        raise InvalidValueError(f"{path} is one of the command's inputs, so it is not overwritten")
    if os.path.lexists(path) and not replace:
        raise InvalidValueError(f"{path} exists", hint=f"pass {other}--force to overwrite it")
