"""How even our folds are beside those of scikit-learn's StratifiedGroupKFold, and what dealing them costs.

python -m benchmarks.splits [--cohorts=20] [--sources=100000]
"""

import argparse
import time

import numpy as np

from benchmarks.site_cohorts import Shape, Unevenness, draw_cohort, members_of, our_folds, sklearn_folds, unevenness
from transforms.cohort.splits import assign

FOLDS, TEST_SHARE = 5, 0.2
TASKS = ("folds", "test split", "folds of our train split", "folds of each one's own train split")
SHAPES = {
    "216 patients, 25 sites": Shape(216, 25),
    "10 sites": Shape(300, 10, skew=0.6),
    "a few huge sites": Shape(1000, 40, skew=1.8),
    "sites of one class": Shape(400, 30, mixing=0.2),
    "a rare class": Shape(600, 40, (0.95, 0.05)),
    "six classes": Shape(900, 60, (0.4, 0.2, 0.2, 0.1, 0.07, 0.03)),
    "no classes": Shape(216, 25, (1.0,)),
    "400 families": Shape(800, 400, (0.5, 0.3, 0.2), skew=0.5),
    "no sites": Shape(203, 0, (0.5, 0.3, 0.2)),
}


def compare(shape: Shape, seed: int) -> dict[str, tuple[Unevenness, Unevenness]]:
    """Our unevenness and scikit-learn's on one cohort, for each of TASKS."""
    sites, classes = draw_cohort(shape, seed)
    alone = our_folds(sites, classes, FOLDS, seed), sklearn_folds(sites, classes, FOLDS)
    ours, theirs = our_folds(sites, classes, FOLDS, seed, TEST_SHARE), sklearn_folds(sites, classes, FOLDS, TEST_SHARE)
    train = ours >= 0
    same_train = ours[train], sklearn_folds(sites[train], classes[train], FOLDS)
    measured = (
        [unevenness(found, classes, FOLDS) for found in alone],
        [unevenness(found < 0, classes, 2, (1 - TEST_SHARE, TEST_SHARE)) for found in (ours, theirs)],
        [unevenness(found, classes[train], FOLDS) for found in same_train],
        [unevenness(found, classes, FOLDS) for found in (ours, theirs)],
    )
    return {task: (one, other) for task, (one, other) in zip(TASKS, measured, strict=True)}


def print_row(task: str, name: str, pairs: np.ndarray) -> None:
    """Means over the cohorts, ours first; then in how many ours is worse, by each measure."""
    cells = [f"{ours:.1f} / {theirs:.1f}" for ours, theirs in (pairs.mean(0) * (1, 100, 100)).T]
    worse = ", ".join(map(str, (pairs[:, 0] > pairs[:, 1]).sum(0)))
    print(f"| {task} | {name} | {' | '.join(cells)} | {worse} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=20, help="of each shape")
    parser.add_argument("--sources", type=int, default=100_000, help="for the timing")
    flags = parser.parse_args()
    found = {name: [compare(shape, seed) for seed in range(flags.cohorts)] for name, shape in SHAPES.items()}
    print("| task | cohort | size, patients | classes, % | mix, % | cohorts where ours is worse |")
    print("| --- " * 6 + "|")
    for task in TASKS:
        for name, cohorts in found.items():
            print_row(task, name, np.array([cohort[task] for cohort in cohorts]))
    for sites in (0, 25, flags.sources // 100, flags.sources // 2):
        members = members_of(*draw_cohort(Shape(flags.sources, sites), 0))
        started = time.process_time()
        assign(members, {"train": 1 - TEST_SHARE, "test": TEST_SHARE}, FOLDS)
        print(f"{flags.sources:,} patients, {sites:,} sites: {time.process_time() - started:.2f} s of CPU")


if __name__ == "__main__":
    main()
