"""ESN's Table 7: other stage classifiers on Split CIFAR-100."""

from dataclasses import replace

from experiments.common.cli import main
from experiments.common.experiment import define_final_metrics_table
from experiments.common.protocols import TINY_VIT, create_esn_run
from experiments.common.rows import Row

SHORT_FIELDS = {"first_experiences": 3, "train_per_class": 20, "test_per_class": 20, "epochs": 5, "backbone": TINY_VIT}
BASE_RUN = replace(create_esn_run(), short_fields=SHORT_FIELDS)
UNCACHED = {"views": None}
RESNET_RUN = BASE_RUN.create_variant(
    "der-resnet", model={"kind": "esn-der"}, strategy=UNCACHED, backbone="resnet50.a1_in1k"
)
DER_VIT_RUN = BASE_RUN.create_variant("der-vit", model={"kind": "esn-der"}, strategy=UNCACHED)
ATTENTION_RUN = BASE_RUN.create_variant("attention")
ROWS = [
    Row("DER-ViT", DER_VIT_RUN, ["83.43", "5.52"]),
    Row(
        "DER-ResNet50",
        replace(RESNET_RUN, short_fields=SHORT_FIELDS | {"backbone": "resnet18.a1_in1k"}),
        ["80.37", "9.2"],
    ),
    Row("VPT", BASE_RUN.create_variant("vpt", model={"kind": "esn-vpt"}, strategy=UNCACHED), ["85.55", "4.98"]),
    Row("class attention", ATTENTION_RUN, ["86.34", "4.76"]),
]
EXPERIMENT = define_final_metrics_table(__doc__, ROWS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
