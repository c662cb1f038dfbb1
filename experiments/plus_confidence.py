"""Calibration error (ECE), the images that count as known, and the AUROC of known against unknown, in percent."""

from experiments.common.cli import main
from experiments.common.experiment import define_metrics_table
from experiments.common.readout_metrics import READOUT_RUNS

COLUMNS = {
    "ECE, format 1": lambda result: result["exact"]["calibration_error"],
    "ECE": lambda result: result["current"]["calibration_error"],
    "known accepted": lambda result: result["acceptance_rates"]["known"],
    "unknown accepted": lambda result: result["acceptance_rates"]["unknown"],
    "known score": lambda result: result["known_auroc"],
    "maximum softmax": lambda result: result["baseline_aurocs"]["maximum_softmax"],
    "maximum logit": lambda result: result["baseline_aurocs"]["maximum_logit"],
    "nearest mean": lambda result: result["baseline_aurocs"]["nearest_mean"],
}
EXPERIMENT = define_metrics_table(__doc__, READOUT_RUNS, COLUMNS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
