"""Helpers for the tests of runs."""

from html.parser import HTMLParser
from pathlib import Path

from avalanche_esn_muc import load_model
from avalanche_esn_muc.runs.directory import read_results
from tests.support import assert_identical

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "saved"
DETERMINISTIC_KEYS = [
    "final_accuracy",
    "final_forgetting",
    "accuracy_matrix",
    "energy_histograms",
    "stage_classes",
    "confusion_counts",
    "parent",
]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_run(actual_directory, expected_directory):
    """Assert that two finished runs have bit-identical weights and equal metrics."""
    assert_identical(load_model(actual_directory), load_model(expected_directory))
    actual, expected = read_results(actual_directory), read_results(expected_directory)
    assert {key: actual[key] for key in DETERMINISTIC_KEYS} == {key: expected[key] for key in DETERMINISTIC_KEYS}


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
