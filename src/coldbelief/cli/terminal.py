"""What a command shows while it runs, and how it ends."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import typer

from coldbelief.errors import ColdbeliefError
from coldbelief.progress import listening, log

SOME_UNREADABLE, REFUSED, INTERRUPTED = 1, 2, 130


@contextmanager
def running() -> Iterator[None]:
    """Show progress on standard error, and turn a refusal into one message and an exit status."""
    try:
        with _progress():
            yield
    except ColdbeliefError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(REFUSED) from None
    except OSError as error:
        typer.echo(f"Error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}.", err=True)
        raise typer.Exit(REFUSED) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command goes on from its last checkpoint.", err=True)
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def _progress() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import Progress, TaskID

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bars = Progress(console=console, transient=True, refresh_per_second=4)
    shown: dict[str, TaskID] = {}

    def show(task: str, done: int, total: int) -> None:
        if done < total:
            if task not in shown:
                shown[task] = bars.add_task(task, total=total)
            bars.update(shown[task], completed=done)
        elif task in shown:
            bars.remove_task(shown.pop(task))

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(record.getMessage())

    notes = Notes()
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    try:
        with bars if console.is_terminal else nullcontext(), listening(show):
            yield
    finally:
        log.removeHandler(notes)


def summarise(metrics: dict[str, Any], out: Path) -> None:
    for name, scores in {"Test": metrics["test"], **metrics["baselines"]}.items():
        ends = scores["intervals"]["accuracy"]
        interval = " (95% interval {:.1%} to {:.1%})".format(*ends) if ends else ""
        auc = "" if scores["auc"] is None else f", AUC {scores['auc']:.3f}"
        title = name if name == "Test" else f"Baseline ({name.replace('_', ' ')})"
        typer.echo(f"{title}: accuracy {scores['accuracy']:.1%}{interval}{auc}")
    if metrics["positive"]:
        typer.echo(f"Positive class: {metrics['positive']}")
    for caution in metrics["cautions"]:
        typer.echo(caution)
    for chip in sorted({layer["chip"] for layer in metrics["pretraining"] if "chip" in layer}):
        typer.echo(f"Pre-trained on the chip: {chip}")
    if metrics["chip_contributed"] is False:
        typer.echo("The chip contributed nothing: its reads were rejected, or were no better than random bits.")
    typer.echo(f"Report: {out / 'report.html'}")
