"""ESN's Table 5: ablations on Split CIFAR-100, and Eq. 7 as printed."""

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import create_authors_esn_run, create_esn_run, create_no_anchor_variant
from experiments.common.rows import Row

BASE_RUN = create_esn_run()
AUTHORS_RUN, AUTHORS_GROUP = create_authors_esn_run(), "authors' recipe"
NO_SEARCH_RUN = BASE_RUN.create_variant("no-search", strategy={"temperatures": [1.0]})
SHARED_BLOCK_RUN = BASE_RUN.create_variant("shared-block", model={"share_block": True})
ROWS = [
    Row("no anchor", create_no_anchor_variant(BASE_RUN), ["80.21", "9.35"]),
    Row("no temperature search", NO_SEARCH_RUN, ["85.73", "4.88"]),
    Row("no isolation", SHARED_BLOCK_RUN, ["83.94", "6.42"]),
    Row("ESN", BASE_RUN, ["86.34", "4.76"]),
    Row("Eq. 7 as printed", BASE_RUN.create_variant("printed-anchor", strategy={"anchor_form": "paper"})),
    Row("no anchor", create_no_anchor_variant(AUTHORS_RUN), ["80.21", "9.35"], AUTHORS_GROUP),
    Row("ESN", AUTHORS_RUN, ["86.34", "4.76"], AUTHORS_GROUP),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
