"""The compatibility matrix: every stock component, with every strategy, has its effect or is rejected by name."""

import pytest
from avalanche import benchmarks, logging
from avalanche.core import BasePlugin
from avalanche.evaluation import metrics
from avalanche.training import plugins

from tests.compatibility.page import PAGE_PATH, SECTIONS, get_rejection_message, render_page
from tests.compatibility.rows import make_stock_strategy
from tests.support import METHODS, assert_identical, make_model, make_nc_benchmark, make_strategy

ROWS = [row for rows in SECTIONS.values() for row in rows]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_cell_has_effect_or_is_rejected_before_training(row, method):
    if method in row.methods:
        row.check(method)
        return
    strategies = []
    message = get_rejection_message(row, method, strategies)
    assert ("online streams" if row in SECTIONS["Benchmarks"] else row.name.split()[0]) in message
    assert not any(strategy.model.stages for strategy in strategies)


@pytest.mark.parametrize("row", [row for row in ROWS if row.naive_failure], ids=lambda row: row.name)
def test_stated_failure_of_naive_occurs(row):
    with pytest.raises(TypeError, match=row.naive_failure):
        row.reproduce_failure()


def test_synaptic_intelligence_has_no_effect_with_naive():
    def train_naive(*stock_plugins):
        strategy = make_stock_strategy("naive", lambda *_: list(stock_plugins), device="cpu")
        strategy.train(make_nc_benchmark().train_stream)
        return strategy.model

    assert_identical(train_naive(plugins.SynapticIntelligencePlugin(100.0)), train_naive())


@pytest.mark.parametrize(
    "create_plugin",
    [lambda: plugins.EWCPlugin(1000, "online", 0.9), lambda: plugins.RWalkPlugin(5, delta_t=2), plugins.MASPlugin],
    ids=["EWC", "RWalk", "MAS"],
)
def test_regularizer_limits_drift_of_shared_esn_block(create_plugin):
    def measure_drift(*stock_plugins):
        strategy = make_strategy("esn", make_model("esn", share_block=True), plugins=stock_plugins)
        weights = []
        for experience in make_nc_benchmark().train_stream:
            strategy.train(experience)
            weights.append(strategy.model.heads[0].proj.weight.detach().clone())
        return weights[0].dist(weights[1])

    assert measure_drift(create_plugin()) < measure_drift()


def test_matrix_has_row_for_every_stock_component():
    def list_subclasses(module, base):
        return {name for name, value in vars(module).items() if isinstance(value, type) and base in value.__mro__[1:]}

    expected = list_subclasses(plugins, BasePlugin) - {"SupervisedPlugin"}
    expected |= list_subclasses(logging, logging.BaseLogger)
    expected |= {name for name in vars(metrics) if name.endswith("_metrics")}
    expected |= {name for name in vars(benchmarks) if name.endswith("_benchmark")}
    assert len(expected) > 50
    assert expected - {row.name.split()[0] for row in ROWS} == set()


def test_docs_page_is_current():
    assert PAGE_PATH.read_text() == render_page(), "run: python -m tests.compatibility.page"
