"""The versions of what modekit stores.

Each kind has its own, so a file whose format has not changed still opens in an older install.
"""

CARD_FORMAT = 3
RUN_FORMAT = 3
SWEEP_FORMAT = 2
