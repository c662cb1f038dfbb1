"""The quantitative claims of the two papers, which `experiments.reproduction` evaluates. Values are in percent."""

from statistics import fmean

from experiments import (
    esn_table5,
    esn_table6,
    esn_table7,
    muc_figure3,
    muc_figure5,
    muc_figure8,
    muc_table1,
    muc_table2,
    muc_table3,
    muc_table4,
    muc_table5,
)
from experiments.common.claims import define_gain_claim, define_range_claim, define_value_claim
from experiments.common.protocols import (
    MUC_METHOD_LABELS,
    Result,
    create_authors_esn_run,
    create_esn_run,
    create_joint_esn_run,
    create_muc_run,
    create_no_anchor_variant,
)
from experiments.common.status import DATASET_LABELS


def get_final_forgetting(result: Result) -> float:
    return 100 * result["final_forgetting"]


def get_first_task_accuracy(result: Result) -> float:
    return 100 * result["accuracy_matrix"][0][0]


def compute_ratio_gain(result: Result, baseline_result: Result, *joint_results: Result) -> float:
    ratio, baseline_ratio = (muc_table1.compute_mean_ratio(each, joint_results) for each in (result, baseline_result))
    return 100 * (ratio - baseline_ratio)


def compute_distance_gain(result: Result) -> float:
    return fmean(result["with"]) - fmean(result["without"])


ESN_RUN, MUC_MAS_RUN, MUC_LWF_RUN = create_esn_run(), create_muc_run("muc-mas"), create_muc_run("muc-lwf")
ESN_RECIPES = {"our defaults": ESN_RUN, "authors' recipe": create_authors_esn_run()}
ESN_CLAIMS = [
    *(
        claim
        for recipe, run in ESN_RECIPES.items()
        for claim in (
            define_value_claim(f"ESN Table 1: accuracy on CIFAR-100, {recipe}", run, "86.34 ± 0.52"),
            define_value_claim(
                f"ESN Table 1: forgetting, {recipe}", run, "4.76 ± 0.14", get_final_forgetting, is_upper_bound=True
            ),
        )
    ),
    define_value_claim("ESN Table 1: accuracy of joint training", create_joint_esn_run("cifar100"), "91.27 ± 0.18"),
    define_value_claim("ESN Table 2: accuracy on 5-Datasets", create_esn_run("five-datasets"), "85.71 ± 1.47"),
    define_value_claim("ESN Table 3: accuracy on CORe50", create_esn_run("core50"), "91.80 ± 0.31"),
    define_value_claim("ESN Table 4: accuracy on Split DomainNet", create_esn_run("split-domainnet"), "68.76 ± 0.12"),
    *(
        define_gain_claim(f"ESN Table 5: gain of the anchor, {recipe}", [run, create_no_anchor_variant(run)], "6.13")
        for recipe, run in ESN_RECIPES.items()
    ),
    define_gain_claim("ESN Table 5: gain of the temperature search", [ESN_RUN, esn_table5.NO_SEARCH_RUN], "0.61"),
    define_gain_claim("ESN Table 5: gain of parameter isolation", [ESN_RUN, esn_table5.SHARED_BLOCK_RUN], "2.40"),
    define_range_claim("ESN Table 6: accuracy range over six anchors Δ", esn_table6.EXPERIMENT.runs, "0.75"),
    define_gain_claim(
        "ESN Table 7: gain of class attention over DER-ViT", [esn_table7.ATTENTION_RUN, esn_table7.DER_VIT_RUN], "2.91"
    ),
]

MUC_GAINS = {
    ("mas", "cifar100"): "4 to 5",
    ("lwf", "cifar100"): "3 to 5",
    ("mas", "tiny-imagenet"): "3 to 4",
    ("lwf", "tiny-imagenet"): "3 to 5",
}
"""The gain of the MUC variant over each baseline (§4.3)."""
MUC_CLAIMS = [
    define_value_claim(
        "MUC Table 4: accuracy after the first task", create_muc_run("lwf"), "82.6", get_first_task_accuracy
    ),
    define_value_claim("MUC Table 4: final accuracy of MUC-MAS", MUC_MAS_RUN, "31.7"),
    *(
        define_gain_claim(
            f"MUC Fig. 3: gain over {MUC_METHOD_LABELS[method]} on {DATASET_LABELS[dataset]}, 5 tasks",
            [create_muc_run(f"muc-{method}", dataset), create_muc_run(method, dataset)],
            paper_value,
        )
        for (method, dataset), paper_value in MUC_GAINS.items()
    ),
    define_gain_claim(
        "MUC Fig. 3: gain of MUC-MAS with K = 3 over K = 2", [MUC_MAS_RUN, muc_figure3.create_run("muc-mas", 2)], "1.5"
    ),
    define_gain_claim(
        "MUC Table 1: gain in forgetting ratio over LwF, 5 tasks",
        [MUC_LWF_RUN, create_muc_run("lwf"), *muc_table1.create_joint_runs("cifar100", 5)],
        "4",
        compute_ratio_gain,
    ),
    define_gain_claim(
        "MUC Table 2: gain in parameter distance from the discrepancy loss",
        [muc_table2.RUN],
        "5.30",
        compute_distance_gain,
    ),
    define_gain_claim(
        "MUC Table 3: gain of two-stage over one-stage MUC-LwF",
        [MUC_LWF_RUN, muc_table3.create_one_stage_run("muc-lwf")],
    ),
    define_gain_claim(
        "MUC Table 4: gain of MUC-MAS over MAS with λ doubled",
        [MUC_MAS_RUN, muc_table4.create_doubled_run("mas")],
        "0.9",
    ),
    define_gain_claim("MUC Table 5: gain of the stability factor", [MUC_MAS_RUN, muc_table5.NO_FACTOR_RUN], "0.9"),
    define_range_claim(
        "MUC Fig. 5: accuracy range of MUC-MAS over three OOD datasets",
        [muc_figure5.create_run("muc-mas", ood_dataset) for ood_dataset in muc_figure5.OOD_DATASETS],
    ),
    define_gain_claim(
        "MUC Fig. 8: gain over LwF, both with exemplars",
        [muc_figure8.create_exemplar_run(method) for method in ("muc-lwf", "lwf")],
        "3",
    ),
]
CLAIMS = ESN_CLAIMS + MUC_CLAIMS
