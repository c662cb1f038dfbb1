"""Readout ablations: the final accuracy of a completed run with its readout replaced."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch

from avalanche_esn_muc.models.readout import Readout
from experiments.common.analysis import CompletedRun, create_analysis_run
from experiments.common.experiment import Experiment
from experiments.common.protocols import Result, Run
from experiments.common.results import ResultStore
from experiments.common.tables import Table, format_mean_std

HEADS_ONLY_KEY = "the heads alone"
HEAD_WEIGHT_FACTORS = {
    "the statistics alone": 0,
    "both, with half the weight on the heads": 0.5,
    "both: the default": 1,
    "both, with twice the weight on the heads": 2,
}
"""Multipliers of `Readout.head_weight`, by their key in the result files."""
LABELS = {
    HEADS_ONLY_KEY: "heads only",
    "the statistics alone": "readout only",
    "both, with half the weight on the heads": "heads and readout, head weight halved",
    "both: the default": "heads and readout (default)",
    "both, with twice the weight on the heads": "heads and readout, head weight doubled",
    "both, without random features": "heads and readout, no random features",
    "both, without the inner layers": "heads and readout, no intermediate layers",
    "both, not following the drift": "heads and readout, no drift compensation",
}
"""Row labels, by their key in the result files."""

type ReadoutFactory = Callable[[CompletedRun, Readout], dict[str, Readout]]
"""Takes a run and its trained readout, and returns ablated readouts by their key in `LABELS`."""


@torch.no_grad()
def _evaluate_ablations(run: CompletedRun, create_readouts: ReadoutFactory) -> Result:
    trained_readout = run.load_model(run.task_count).readout
    readouts = {HEADS_ONLY_KEY: None} | {key: deepcopy(trained_readout) for key in HEAD_WEIGHT_FACTORS}
    for key, factor in HEAD_WEIGHT_FACTORS.items():
        readouts[key].head_weight *= factor
    readouts |= create_readouts(run, trained_readout)
    accuracies = run.evaluate_readouts(run.task_count, list(readouts.values())).mean(dim=1)
    return {"accuracies": dict(zip(readouts, accuracies.tolist(), strict=True))}


def _create_table(run: Run, store: ResultStore) -> Table:
    accuracies = [result["accuracies"] for result in store.load(run)]
    rows = [
        [LABELS[key], format_mean_std(seed_accuracies[key] for seed_accuracies in accuracies), store.get_status(run)]
        for key in (accuracies[0] if accuracies else ())
    ]
    return Table(["", "final accuracy", "status"], rows or [["all readouts", "", store.get_status(run)]])


def define_readout_ablation(
    title: str, base_run: Run, create_readouts: ReadoutFactory, size: str = "full"
) -> Experiment:
    """Return an experiment that evaluates `base_run` with rescaled head weights and with `create_readouts`' output."""
    run = create_analysis_run(base_run, "parts", partial(_evaluate_ablations, create_readouts=create_readouts))
    return Experiment(title=title, runs=[run], create_table=partial(_create_table, run), size=size)
