"""Compare MODE with ERM and a rival on a held-out domain, and estimate Theorem 2's terms.

    python examples/researcher.py PACS

Started again, it goes on where it stopped.
"""

import logging
import sys
from pathlib import Path

from modekit.theory.from_run import bound
from modekit.train.sweep import format_table, sweep, table

METHODS = ["erm", "mixstyle", "mode-f", "mode-x"]


def main(data: Path, target: str = "sketch", seeds: int = 3, **settings: object) -> None:
    out = Path("sweeps/researcher")
    sweep(data, out=out, methods=METHODS, targets=target, seeds=seeds, settings=settings)
    print(format_table(table(out, baseline="erm")))

    for method in ("mode-f", "mode-x"):
        found = bound(min(out.glob(f"runs/{method}_*")), samples=64)
        assert found.explored
        print(
            f"{method}: the explored styles lie {found.explored.distance:.1f} from {target}'s. "
            f"The bound is {found.bound:.3g}{', which is vacuous' if found.vacuous else ''}."
        )


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(Path(sys.argv[1]))
