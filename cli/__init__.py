"""Arguments in, tables out. Heavy imports wait until a command needs them."""

from modekit.cli.app import main

__all__ = ["main"]
