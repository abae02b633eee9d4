"""The training methods: a file each, in a folder for each family, and their registry."""

import sys

from modekit.train.methods.registry import METHODS

# Users' subclasses import their base as `modekit.train.methods.mode_f`, without the family. A run
# resumes only with its method's file unchanged, so those names stay.
for _module in {method.__module__ for method in METHODS.values()}:
    sys.modules.setdefault(f"{__name__}.{_module.rpartition('.')[2]}", sys.modules[_module])
