"""How often `bound`'s limit of the risk in the target's styles holds, and how often it is useful.

    python benchmarks/restyled_risk.py RUN...

Each run is held against every domain of its data that it has not seen.
"""

import argparse

from modekit.cli.show import table
from modekit.core.data.index import index_dataset
from modekit.theory.from_run import bound
from modekit.train import load_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    rows, holds, useful = [], 0, 0
    for model in map(load_run, parser.parse_args().runs):
        for domain in index_dataset(model.run.manifest()["data"]).domain_names:
            if domain not in model.card.sources:
                d = bound(model, target=domain, samples=64)
                own, true = d.restyled_risk, d.check.risk
                figures = own.risk, own.upper, true, d.uniform_guess_risk, d.bound
                rows.append([model.run.path.name, domain, *(f"{each:.2f}" for each in figures)])
                holds, useful = holds + (own.upper >= true), useful + (not own.vacuous)
    table(["run", "target", "restyled", "its limit", "true", "a guess", "Eq. 52"], rows, left=2)
    print(f"Of {len(rows)} limits, {holds} are above the true risk, and {useful} are not vacuous")


if __name__ == "__main__":
    main()
