"""Ablations of ESNPlus, on a validation split of 20% of CIFAR-100's training images."""

from avalanche_esn_muc.models.ridge import RidgeReadout
from experiments.common.ablation import define_readout_ablation
from experiments.common.analysis import CompletedRun
from experiments.common.cli import main
from experiments.common.protocols import create_esn_run, create_plus_variant


def create_readouts(run: CompletedRun, readout: RidgeReadout) -> dict[str, RidgeReadout]:
    """Solve the ridge regression again on the backbone's features only."""
    feature_dim = len(readout.center)
    head_classes = [head.class_ids for head in run.load_model(run.task_count).stages]
    statistics = readout.get_statistics(head_classes)
    statistics = statistics._replace(
        means=statistics.means[:, :feature_dim], components=statistics.components[:, :feature_dim]
    )
    linear_readout = RidgeReadout.create_unfitted(readout.center, readout.projection[:, :0])
    return {"both, without random features": linear_readout.refit(statistics, head_classes)}


BASE_RUN = create_plus_variant(create_esn_run()).create_variant("validation", validation=True)
EXPERIMENT = define_readout_ablation(__doc__, BASE_RUN, create_readouts)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
