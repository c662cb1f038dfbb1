"""MUC's Table 2: distances between the first task's side classifiers, and their accuracy (§4.2)."""

import torch
from torch import nn

from avalanche_esn_muc.data.batches import get_targets
from avalanche_esn_muc.muc.plugins.side_classifiers import train_side_classifiers
from experiments.common.analysis import CompletedRun, compute_outputs, create_analysis_run
from experiments.common.cli import main
from experiments.common.experiment import Experiment
from experiments.common.protocols import Result, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.tables import Table, format_mean_std

PAPER_VALUES = {"without": ["0.057", "0.059", "0.054"], "with": ["5.284", "5.110", "5.662"]}
PAIR_LABELS = ["1 and 2", "1 and 3", "2 and 3"]
SIDE_COUNT, VIEW_COUNT = 3, 3


def compute_pairwise_distances(head: nn.Module) -> list[float]:
    """Return the Euclidean distance between the parameters of each pair of `head`'s side classifiers."""
    return torch.pdist(torch.cat([head.side_weight.flatten(1), head.side_bias], dim=1)).tolist()


def analyze_run(run: CompletedRun) -> Result:
    model, train_set, final_model = run.load_model(1), run.get_train_dataset(1), run.load_model(run.task_count)
    features = torch.stack([compute_outputs(model.encode, train_set) for _ in range(VIEW_COUNT)])
    ablated_head = model.create_head(model.heads[0].class_ids)
    targets = torch.searchsorted(ablated_head.classes, get_targets(train_set))
    train_side_classifiers(ablated_head, [(view, targets) for view in features], features[0], epochs=80, weight=0)
    accuracies = []
    for experience in run.benchmark.test_stream:
        predictions = compute_outputs(final_model.side_scores, experience.dataset).argmax(dim=2)
        accuracies.append((predictions == get_targets(experience.dataset)[:, None]).double().mean(dim=0))
    return {
        "with": compute_pairwise_distances(model.heads[0]),
        "without": compute_pairwise_distances(ablated_head),
        "side_accuracy": torch.stack(accuracies).mean(dim=0).tolist(),
    }


RUN = create_analysis_run(create_muc_run("muc-lwf"), "side-classifiers", analyze_run)


def create_table(store: ResultStore) -> Table:
    results, status, cells = store.load(RUN), store.get_status(RUN), []
    for key, paper_values in PAPER_VALUES.items():
        for index, pair in enumerate(PAIR_LABELS):
            distance = format_mean_std((result[key][index] for result in results), scale=1, digits=3)
            cells.append([f"distance of {pair}, {key} the discrepancy loss", paper_values[index], distance, status])
    for index in range(SIDE_COUNT):
        accuracy = format_mean_std(result["side_accuracy"][index] for result in results)
        cells.append(
            [f"final accuracy of side classifier {index + 1}", "similar to the main classifier", accuracy, status]
        )
    return Table(["", "paper", "ours", "status"], cells)


EXPERIMENT = Experiment(title=__doc__, runs=[RUN], create_table=create_table)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
