"""Accuracy, and the AUROC of the best membership attack, with exact and with stored statistics, in percent."""

from experiments.common.cli import main
from experiments.common.experiment import define_metrics_table
from experiments.common.readout_metrics import READOUT_RUNS

COLUMNS = {
    "accuracy, exact": lambda result: result["exact"]["accuracy"],
    "accuracy": lambda result: result["current"]["accuracy"],
    "exact statistics": lambda result: max(result["exact"]["all_stages"]["statistics"].values()),
    "statistics": lambda result: max(result["current"]["all_stages"]["statistics"].values()),
    "scores": lambda result: max(result["current"]["all_stages"]["scores"].values()),
    "statistics, last stage": lambda result: max(result["current"]["last_stage"]["statistics"].values()),
    "scores, last stage": lambda result: max(result["current"]["last_stage"]["scores"].values()),
}
EXPERIMENT = define_metrics_table(__doc__, READOUT_RUNS, COLUMNS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
