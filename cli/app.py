"""The `modekit` command: its subcommands, its notes and its exit status."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from modekit.cli import bound, data, demo, deploy, doctor, evaluation, serve, site, sweeps, training

_FOR_TRAINING = ("torch", "torchvision", "timm", "safetensors", "onnx", "onnxscript")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    data.check,
    training.train,
    site.diagnose,
    site.label,
    site.adapt,
    deploy.export,
    deploy.predict,
    evaluation.evaluate,
    deploy.embed,
    serve.serve,
    bound.bound,
    training.explore,
    sweeps.sweep,
    sweeps.table,
    training.methods,
    data.make,
    doctor.doctor,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("modekit"))
        raise typer.Exit


@app.callback()
def _modekit(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Image classifiers for domains that they never saw."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from modekit.cli.show import printable
        from modekit.core.console import stderr

        warning = record.levelno >= logging.WARNING
        text = printable(record.getMessage())
        stderr.print(f"Warning: {text}" if warning else text, style="yellow" if warning else "dim")


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0, with 2 for bad usage or input, and with 1 for anything else."""
    from modekit.core.stopping import handling_signals

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # torch reads it on import
    log = logging.getLogger("modekit")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)
    try:
        with handling_signals():
            app(arguments, prog_name="modekit")
    except Exception as error:
        from modekit.cli.show import printable
        from modekit.core.errors import InputError, ModekitError

        if isinstance(error, ModuleNotFoundError) and error.name in _FOR_TRAINING:
            error = InputError(
                f"This needs {error.name}, which an install for inference leaves out. "
                "Use an ONNX file, or install modekit with all its dependencies."
            )
        if isinstance(error, MemoryError):
            error = ModekitError("Out of memory. Allow more, or take a smaller --batch-size.")
        if not isinstance(error, ModekitError | OSError):
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
