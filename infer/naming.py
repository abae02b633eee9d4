"""The name under which a server offers a model."""

import re
from pathlib import Path

from modekit.core.errors import InputError


def model_name(file: Path, given: str | None = None) -> str:
    """By default the file's, with `_` for whatever would need escaping in a URL."""
    if given == "":
        raise InputError("--name is empty.")
    name = re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", given or file.stem)
    if given and name != given:
        raise InputError(f"--name may have letters, digits, '.', '_' and '-', such as {name}.")
    return name
