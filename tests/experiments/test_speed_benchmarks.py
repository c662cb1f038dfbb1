"""The speed measurements, with minimal workloads."""

import json

import pytest

from benchmarks import page, speed
from benchmarks.workload import Workload
from tests.support import write_image_directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    class_names = [str(index) for index in range(10)]
    return write_image_directory(tmp_path_factory.mktemp("data"), class_names, (("train", 3), ("test", 2)))


@pytest.mark.parametrize("name", [name for name in speed.MEASUREMENTS if name != "command-line"])
def test_measurement_reports_metrics_of_result_file(name, data_directory, tmp_path, backbone, small_ridge):
    workload = Workload(
        data_directory=data_directory,
        temporary_directory=tmp_path,
        cache_directory=tmp_path / "cache",
        backbone=backbone,
        small_backbone=backbone,
        is_smoke_test=True,
    )
    metrics = speed.run_measurement(name, workload, speed.run_trial)["figures"]
    saved_metrics = json.loads(page.get_result_path("cpu").read_text())["paths"][name]["figures"]
    assert metrics.keys() - {"packed_flops"} == saved_metrics.keys() - {"packed_flops"}
    assert all(value > 0 for value in metrics.values())
