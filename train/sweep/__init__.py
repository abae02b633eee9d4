"""Methods by targets by seeds under DomainBed's protocol, and the table that comes of them."""

from modekit.train.sweep.render import format_table
from modekit.train.sweep.run import SweepResult, sweep
from modekit.train.sweep.summary import Table, table

__all__ = ["SweepResult", "Table", "format_table", "sweep", "table"]
