"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _in_panel(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **more)


def _sizes(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise typer.BadParameter("give whole numbers separated by commas, such as 24,32,64")
    return tuple(int(part) for part in text.split(","))


Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="Class folders, a table of paths or features, an .npz, or MNIST.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a model file.")]
Out = Annotated[Path, typer.Option(help="The folder for the results.")]
TestFold = Annotated[int | None, typer.Option(help="Keep this fold of the data's fold column for testing.")]
Jobs = Annotated[int, typer.Option(min=1, help="Fits to run at once, in separate processes.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31, help="Fixes the split and the training.")]

Sampler = Annotated[
    str | None,
    _in_panel(
        "Model",
        "annealer, cd, pcd, tempering, population, exact or none. Default: annealer where a layer fits, else pcd.",
    ),
]
Chip = Annotated[
    str | None, _in_panel("Model", "Simulated: advantage2 (default), advantage, dw2x. Real: dwave or dwave:SOLVER.")
]
ChipSeconds = Annotated[
    float | None, _in_panel("Model", "The most chip time to use. Default: 30 on a real chip.", min=0)
]
Layers = Annotated[str | None, _in_panel("Model", "Units in each layer, such as 24,32,64,96.", callback=_sizes)]
Epochs = Annotated[int | None, _in_panel("Model", "Most epochs of fine-tuning.", min=0)]
PretrainUpdates = Annotated[int | None, _in_panel("Model", "Pre-training updates for each layer.", min=1)]
ImageSize = Annotated[int | None, _in_panel("Model", "Resize images to this shorter side.", min=1, max=2048)]
LabelledGroups = Annotated[
    int | None, _in_panel("Model", "Keep labels for only this many groups a class; the rest only pre-train.", min=2)
]

Label = Annotated[str | None, _in_panel("Data", "The column of classes. Default: label.")]
PathColumn = Annotated[str | None, _in_panel("Data", "The column of image paths. Default: path.", "--path-column")]
Group = Annotated[
    str | None, _in_panel("Data", "The column of patients, or none. Default: a group, patient, case or subject column.")
]
GroupPattern = Annotated[
    str | None, _in_panel("Data", "A regular expression that finds the patient in a file name, such as '^(P\\d+)_'.")
]
Features = Annotated[
    str | None, _in_panel("Data", "A table's feature columns: names, patterns or FIRST:LAST, separated by commas.")
]
Positive = Annotated[str | None, _in_panel("Data", "Of two classes, the one that sensitivity is about.")]
