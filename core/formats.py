"""The versions of what modekit stores.

Each kind has its own, so a file whose format has not changed still opens in an older install.
"""

from modekit.core.errors import InputError

CARD_FORMAT = 2
RUN_FORMAT = 2
SWEEP_FORMAT = 1


def check_format(version: int, newest: int, origin: object) -> None:
    if version > newest:
        raise InputError(
            f"{origin} has format {version}, and this modekit reads up to format {newest}. "
            "Install a newer modekit."
        )
