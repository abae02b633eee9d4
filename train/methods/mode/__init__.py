"""MODE: its objective, and a file for each kind of style that it explores."""

from modekit.train.methods.mode.objective import Mode, ModeOptions

__all__ = ["Mode", "ModeOptions"]
