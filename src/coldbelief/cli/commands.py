"""The commands. Each hands its arguments to the workflow of the same name."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from coldbelief import __version__, workflows
from coldbelief.cli import options, terminal

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"coldbelief {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Deep belief networks trained with annealer samples, for lung cancer imaging. For research only."""


def _gather(kind: Any, arguments: dict[str, Any]) -> Any:
    """A `Recipe` or `Columns` from the command's arguments of the same names."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})


@app.command()
def demo(out: options.Out = Path("demo-run")) -> None:
    """Train on generated tissue, offline, in about a minute."""
    with terminal.running():
        metrics = workflows.demo(out)
    typer.echo("The images are generated, so these figures say nothing about real tissue.")
    terminal.summarise(metrics, out)


@app.command()
def train(
    data: options.Data,
    out: options.Out,
    test_fold: options.TestFold = None,
    tuned: Annotated[Path | None, typer.Option(help="Use the settings that tune found, from its folder.")] = None,
    seed: options.Seed = 0,
    sampler: options.Sampler = None,
    chip: options.Chip = None,
    chip_seconds: options.ChipSeconds = None,
    layers: options.Layers = None,
    epochs: options.Epochs = None,
    pretrain_updates: options.PretrainUpdates = None,
    image_size: options.ImageSize = None,
    labelled_groups: options.LabelledGroups = None,
    features: options.Features = None,
    label: options.Label = None,
    path: options.PathColumn = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    positive: options.Positive = None,
) -> None:
    """Train a model, test it on patients that it never saw, and write a report."""
    given = dict(locals())
    with terminal.running():
        recipe, columns = _gather(workflows.Recipe, given), _gather(workflows.Columns, given)
        metrics = workflows.train(data, out, recipe, columns, test_fold=test_fold, tuned=tuned)
    terminal.summarise(metrics, out)


@app.command()
def predict(
    run: options.Run,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images, folders, tables or .npz files.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    path: options.PathColumn = None,
) -> None:
    """Predict new images. An unreadable one gets its own row, and exit status 1."""
    with terminal.running():
        table = workflows.predict(run, inputs, out, workflows.Columns(path=path))
    n_unreadable = int((table["status"] == "unreadable").sum())
    typer.echo(f"Wrote {len(table)} rows to {out}" + (f"; {n_unreadable} unreadable." if n_unreadable else "."))
    if n_unreadable:
        raise typer.Exit(terminal.SOME_UNREADABLE)


@app.command()
def evaluate(
    run: options.Run,
    data: options.Data,
    out: options.Out,
    label: options.Label = None,
    path: options.PathColumn = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    positive: options.Positive = None,
) -> None:
    """Score a trained model on labelled data, leaving out what it was trained on."""
    given = dict(locals())
    with terminal.running():
        metrics = workflows.evaluate(run, data, out, _gather(workflows.Columns, given), positive=positive)
    terminal.summarise(metrics, out)


@app.command()
def crossval(
    data: options.Data,
    out: options.Out,
    folds: Annotated[int | None, typer.Option(min=2, help="Default: the data's own folds, or else 5.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Repeat with new seeds.")] = 1,
    refit: Annotated[bool, typer.Option("--refit", help="Also train on all of the data, and save that model.")] = False,
    jobs: options.Jobs = 1,
    seed: options.Seed = 0,
    sampler: options.Sampler = None,
    chip: options.Chip = None,
    chip_seconds: options.ChipSeconds = None,
    layers: options.Layers = None,
    epochs: options.Epochs = None,
    pretrain_updates: options.PretrainUpdates = None,
    image_size: options.ImageSize = None,
    labelled_groups: options.LabelledGroups = None,
    features: options.Features = None,
    label: options.Label = None,
    path: options.PathColumn = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    positive: options.Positive = None,
) -> None:
    """Predict every row with a model that never saw its group, and report on them all."""
    given = dict(locals())
    with terminal.running():
        recipe, columns = _gather(workflows.Recipe, given), _gather(workflows.Columns, given)
        metrics = workflows.crossval(data, out, recipe, columns, folds=folds, repeats=repeats, refit=refit, jobs=jobs)
    terminal.summarise(metrics, out)


@app.command()
def compare(
    data: options.Data,
    out: options.Out,
    samplers: Annotated[str, typer.Option(help="To run beside the annealer and the two controls.")] = "cd,pcd",
    seeds: Annotated[int, typer.Option(min=2, help="How many times to repeat each.")] = 5,
    seed: options.Seed = 0,
    chip: options.Chip = None,
    chip_seconds: options.ChipSeconds = None,
    layers: options.Layers = None,
    epochs: options.Epochs = None,
    pretrain_updates: options.PretrainUpdates = None,
    image_size: options.ImageSize = None,
    features: options.Features = None,
    label: options.Label = None,
    path: options.PathColumn = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
) -> None:
    """Train one small model under each sampler, and say whether the annealer helped."""
    given = dict(locals())
    with terminal.running():
        recipe, columns = _gather(workflows.Recipe, given), _gather(workflows.Columns, given)
        metrics = workflows.compare(
            data, out, recipe, columns, samplers=samplers.replace(",", " ").split(), seeds=seeds
        )
    typer.echo(f"Report: {out / 'report.html'}\n{metrics['verdict']}")


@app.command()
def tune(
    data: options.Data,
    out: options.Out,
    test_fold: options.TestFold = None,
    jobs: options.Jobs = 1,
    seed: options.Seed = 0,
    sampler: options.Sampler = None,
    chip: options.Chip = None,
    chip_seconds: options.ChipSeconds = None,
    layers: options.Layers = None,
    epochs: options.Epochs = None,
    pretrain_updates: options.PretrainUpdates = None,
    image_size: options.ImageSize = None,
    features: options.Features = None,
    label: options.Label = None,
    path: options.PathColumn = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
) -> None:
    """Search the learning rate and weight decay on validation data, for train --tuned."""
    given = dict(locals())
    with terminal.running():
        recipe, columns = _gather(workflows.Recipe, given), _gather(workflows.Columns, given)
        metrics = workflows.tune(data, out, recipe, columns, test_fold=test_fold, jobs=jobs)
    typer.echo(", ".join(f"{name} {value:g}" for name, value in metrics["settings"].items()))
    typer.echo(f"Report: {out / 'report.html'}\nUse it with: coldbelief train ... --tuned {out}")


@app.command()
def reproduce(
    mnist: Annotated[Path, typer.Argument(metavar="MNIST_DIR", help="As from: coldbelief fetch mnist.")],
    out: options.Out,
    quick: Annotated[bool, typer.Option("--quick", help="A rough run of about a minute.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Reduce nothing, which takes days on two cores.")] = False,
    lung: Annotated[Path | None, typer.Option(metavar="DATA", help="Also run the lung experiment on these.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Trials to run at once. Default: one a core.")] = None,
) -> None:
    """Run the experiments of Ward and Bambos, and set their figures beside ours."""
    if quick and full:
        raise typer.BadParameter("choose --quick or --full, not both")
    with terminal.running():
        scale = "quick" if quick else "full" if full else "default"
        metrics = workflows.reproduce(mnist, out, scale=scale, lung_data=lung, jobs=jobs or -1)
    for row in metrics["claims"]:
        typer.echo(f"{row['verdict']:>13}  {row['claim'].rpartition(': ')[0] or row['claim']}")
    typer.echo(f"Report: {out / 'report.html'}")


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(metavar="mnist")],
    url: Annotated[str | None, typer.Option(help="The folder of another mirror.")] = None,
) -> None:
    """Download a public data set into your cache, check it, and print its folder."""
    with terminal.running():
        folder = workflows.fetch(name, url)
    typer.echo(folder)
