"""The tables of docs/accuracy.md in which everything is charged.

The baselines' step is tuned on validation data. The default runs as it stands.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from sklearn import datasets
from studies import Settings, Study, main, points, print_table
from torch import nn

import fedstas_dp
from fedstas_dp.sweep import Row, estimate

EPSILON, STEP, SKEW = "budget.epsilon", "server.learning_rate", "data.size_skew"
RAW: Settings = {"input_statistics": False}
PLAIN: Settings = {"training.dp_sgd": False, "budget.covers": "size_reports"}
BASELINES: dict[str, Settings] = {
    "FedAvg": {"preset": "fedavg"},
    "Draws by size": {"preset": "size-weighted"},
    "Strata, equal chances": {"selection.rule": "stratified"},
}


def accuracies(rows: list[Row]) -> None:
    print_table(["Setting", "Accuracy"], [[row.labels["case"], points(row.final)] for row in rows])


def defaults(study: Study) -> None:
    cases: dict[str, Settings] = {
        "As it stands": {},
        "Log-normal sizes": {SKEW: 1},
        "Epsilon 1": {EPSILON: 1},
        "20 rounds": {"rounds": 20},
        "Distributed": {"trust": "distributed"},
        "Epsilon 8": {EPSILON: 8},
        "No input statistics": RAW,
        "No privacy": PLAIN,
        "MNIST": study.mnist,
    }
    accuracies(study.run("defaults", cases))


def records(study: Study) -> None:
    cases: dict[str, Settings] = {
        "Fashion-MNIST, epsilon 3": {},
        "Fashion-MNIST, epsilon 1, 20 rounds": {EPSILON: 1, "rounds": 20},
        "MNIST, epsilon 3": study.mnist,
    }
    accuracies(study.run("records", cases, config="fashion-record"))


def unseen(study: Study) -> None:
    """Raw pixels of a data set that played no part in choosing the defaults."""
    if not study.arguments.cifar:
        return print("The table `unseen` needs --cifar")
    cases: dict[str, Settings] = {
        "As it stands": {},
        "No input statistics": RAW,
        "No privacy": PLAIN,
    }
    cifar = {"data.name": "cifar10", "data.path": study.arguments.cifar}
    return accuracies(study.run("unseen", cases, cifar))


def methods(study: Study) -> None:
    columns = []
    for skew in (0, 1.5):
        validation = {SKEW: skew, "data.validation_fraction": 1 / 6}
        trials = study.run(
            f"tuning-{skew}", BASELINES, validation, seeds=[100], grid={STEP: [0.5, 1, 2]}
        )
        trials.sort(key=lambda row: row.final.mean if row.final else 0)
        steps = {row.labels["case"]: row.labels[STEP] for row in trials}
        cases = {name: changes | {STEP: steps[name]} for name, changes in BASELINES.items()}
        rows = study.run(f"methods-{skew}", cases | {"FedSTaS": {}}, {SKEW: skew})
        columns += [[points(row.final) for row in rows], [*map(steps.get, BASELINES), 1]]
    header = ["Method", "Equal sizes", "Step", "`size_skew = 1.5`", "Step"]
    print_table(header, zip([*BASELINES, "FedSTaS"], *columns, strict=True))


def own_tensors(study: Study) -> None:
    """The breast cancer table in its own units, and digits from 0 to 255, over four clients."""
    cancer, diagnosis = datasets.load_breast_cancer(return_X_y=True)
    pixels, digit = datasets.load_digits(return_X_y=True)
    standardised = (cancer - cancer.mean(0)) / cancer.std(0)
    tasks = {
        "Breast cancer, in its own units": (cancer, diagnosis, lambda: nn.Linear(30, 2)),
        "Breast cancer, standardised": (standardised, diagnosis, lambda: nn.Linear(30, 2)),
        "Digits from 0 to 255": (pixels * 255 / 16, digit, lambda: nn.Linear(64, 10)),
        "Digits from 0 to 1": (pixels / 16, digit, lambda: nn.Linear(64, 10)),
    }
    columns = [{EPSILON: epsilon} | changes for epsilon in (3, 8) for changes in ({}, RAW)]
    seeds = range(2 * study.arguments.seeds)
    lines = [
        [name, *(points(estimate(_score(*task, s, seed) for seed in seeds)) for s in columns)]
        for name, task in tasks.items()
    ]
    print_table(["Inputs", "Epsilon 3", "Without", "Epsilon 8", "Without"], lines)


def _score(
    inputs: np.ndarray,
    labels: np.ndarray,
    model: Callable[[], nn.Module],
    settings: Mapping[str, object],
    seed: int,
) -> float:
    parts = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 5)
    test, *clients = ((inputs[rows], labels[rows]) for rows in parts)
    torch.manual_seed(seed)
    config = {"seed": seed, "evaluate_every": 100, **settings}
    return fedstas_dp.run(config, model=model(), clients=clients, test=test).accuracy or 0.0


if __name__ == "__main__":
    main(__doc__, [defaults, records, unseen, methods, own_tensors])
