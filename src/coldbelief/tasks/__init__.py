"""What a model is for. Each task owns its targets, estimator, baselines, output columns and scoring."""

from importlib import import_module

from coldbelief.tasks.task import Task

__all__ = ["Task", "task_named"]


def task_named(name: str) -> type[Task]:
    """Return the class of a task, which lives in the module of its name. Only that task's libraries are imported."""
    return getattr(import_module(f"coldbelief.tasks.{name}"), name.capitalize())
