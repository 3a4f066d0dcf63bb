"""Arguments, progress and exit status. Nothing heavy is imported until a command runs."""

from coldbelief.cli.commands import app

__all__ = ["app", "main"]


def main() -> None:
    app(prog_name="coldbelief")
