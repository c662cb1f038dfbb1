"""Statuses, tables, plots and generated pages."""

import pytest

from benchmarks import page
from experiments import muc_figure3, muc_figure5, muc_table5, reproduction
from experiments.common.experiment import SCRIPT_NAMES
from experiments.common.protocols import create_esn_run, create_muc_run
from experiments.common.results import ResultStore
from experiments.common.rows import Row
from experiments.common.tables import Table, create_curve_table, create_final_metrics_table
from tests.experiments.support import save_result

MUC_RUN = create_muc_run("muc-mas")
TRAFFIC_SIGNS = ("traffic_signs", 4000)


@pytest.fixture
def store(tmp_path):
    return ResultStore(tmp_path)


@pytest.mark.parametrize(
    ("run", "options", "expected"),
    [
        (MUC_RUN, {}, "full protocol"),
        (MUC_RUN, {"ood": ("svhn", 10_000)}, "full protocol, 10,000 of 73,257 images of SVHN as OOD data"),
        (MUC_RUN, {"ood": TRAFFIC_SIGNS}, "substitute OOD data (traffic signs)"),
        (MUC_RUN, {"data": ("photos", 60_000)}, "substitute data (photos)"),
        (MUC_RUN, {"data": ("cifar100", 6000)}, "shortened (6,000 of 60,000 images)"),
        (MUC_RUN, {"size": "short"}, "shortened (20 epochs)"),
        (muc_figure5.create_run("muc-mas", "gtsrb"), {"ood": ("traffic_signs", 39_209)}, "full protocol"),
        (create_esn_run("five-datasets"), {"data": ("five_datasets", 60_000)}, "shortened (60,000 of 847,127 images)"),
        (create_esn_run("five-datasets"), {"data": ("five-datasets", 847_126)}, "full protocol"),
        (create_esn_run("pacs-domains"), {}, "substitute data (PACS)"),
    ],
)
def test_status_names_deviations(run, options, expected, store):
    save_result(store, run, 0.5, **options)
    assert store.get_status(run) == f"{expected}, 1 seed"


def test_status_includes_deviation_of_any_seed(store):
    save_result(store, MUC_RUN, 0.5)
    save_result(store, MUC_RUN, 0.5, seed=1, ood=TRAFFIC_SIGNS)
    assert store.get_status(MUC_RUN) == "substitute OOD data (traffic signs), 2 seeds"


def test_table_uses_largest_size_and_names_unmeasured_rows(store):
    run = create_esn_run()
    for size, seed, accuracy in (("short", 0, 0.1), ("full", 0, 0.5), ("full", 1, 0.6), ("full", 2, 0.7)):
        save_result(store, run, accuracy, size, seed)
    save_result(store, run.create_variant("small"), 0.2, "short")
    rows = [Row("base", run, ["61"]), Row("published", None, ["9"])]
    rows += [Row(name, run.create_variant(name)) for name in ("small", "new")]
    rows += [Row(name, run.create_variant(name), group="other data") for name in ("a", "b")]
    table = create_final_metrics_table(rows, store)
    assert table.to_markdown() == (
        "|  | accuracy, paper | accuracy, ours | forgetting, ours | status |\n"
        "| --- | --- | --- | --- | --- |\n"
        "| base | 61 | 60.00 ± 10.00 | 30.00 ± 10.00 | full protocol, 3 seeds |\n\n"
        "Measured only at another size: small. Not run: new; other data (all rows). Not implemented: published.\n"
    )
    assert "published,9,,,,not implemented\n" in table.to_csv()


def test_reference_row_follows_size_of_its_variants(store):
    save_result(store, MUC_RUN, 0.8)
    assert create_curve_table(muc_table5.ROWS, store).rows[2][2] == "90.0, 80.0"
    save_result(store, MUC_RUN, 0.5, "brief")
    save_result(store, muc_table5.NO_FACTOR_RUN, 0.4, "brief")
    assert [row[2] for row in create_curve_table(muc_table5.ROWS, store).rows] == ["90.0, 40.0", "", "90.0, 50.0"]


def test_labels_and_legends_name_substitute_data(store):
    save_result(store, MUC_RUN, 0.5, "short", ood=TRAFFIC_SIGNS)
    save_result(store, create_muc_run("mas"), 0.4, "brief")
    label = "MUC-MAS, traffic signs (substitute for SVHN)"
    assert muc_figure5.EXPERIMENT.create_table(store).rows[0][0] == f"CIFAR-100: {label}"
    for script, expected in (
        (muc_figure5, label),
        (muc_figure3, "MUC-MAS, K = 3, substitute OOD data (traffic signs)"),
    ):
        (axes,) = script.EXPERIMENT.create_plot(store).axes
        assert [line.get_label() for line in axes.lines] == [expected] and axes.get_title().endswith("short size")


def test_latex_escapes_special_characters():
    assert r"a\_b \& 5\% & 1 $\pm$ 2 \\" in Table(["", ""], [["a_b & 5%", "1 ± 2"]]).to_latex()


def test_pages_match_result_files():
    page_texts = {path: path.read_text(encoding="utf-8") for path in reproduction.PAGE_PATHS}
    assert reproduction.render_pages() == page_texts
    assert all(f"<!-- {name} -->" in "".join(page_texts.values()) for name in ["claims", *SCRIPT_NAMES])
    assert page.render_page() == page_texts[page.PAGE_PATH]
