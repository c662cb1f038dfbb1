"""ESNPlus compared with ESN, with default settings unless stated."""

from dataclasses import replace

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.pacs import CROSS_DOMAIN_STREAM, DOMAIN_STREAM
from experiments.common.protocols import (
    FASHION_MNIST,
    TINY_VIT,
    create_adapter_variant,
    create_esn_run,
    create_plus_variant,
)
from experiments.common.rows import Row

FASHION_MNIST_RUN = create_esn_run(FASHION_MNIST).create_variant("tiny", backbone=TINY_VIT, experiences=5)
CIFAR100_GROUP = "CIFAR-100, 10 stages"
ESN_RUNS = {
    CIFAR100_GROUP: create_esn_run(),
    "PACS, domain-incremental": create_esn_run(DOMAIN_STREAM),
    "PACS, cross-domain": create_esn_run(CROSS_DOMAIN_STREAM),
    "PACS, cross-domain, ViT-Ti": create_esn_run(CROSS_DOMAIN_STREAM).create_variant("tiny", backbone=TINY_VIT),
    "Fashion-MNIST, 5 stages, ViT-Ti": replace(
        FASHION_MNIST_RUN, short_fields={"train_per_class": 200, "test_per_class": 200}
    ),
}
ROWS = [
    Row(label, run, group=group, is_reference=run is esn_run)
    for group, esn_run in ESN_RUNS.items()
    for label, run in (("ESN", esn_run), ("ESNPlus", create_plus_variant(esn_run)))
]
ADAPTER_RUN = create_plus_variant(create_adapter_variant(create_esn_run()))
ROWS.insert(2, Row("ESNPlus with adapters", ADAPTER_RUN, group=CIFAR100_GROUP))
EXPERIMENT = define_final_metrics_table(__doc__, ROWS, seed_count=1)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
