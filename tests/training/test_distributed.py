"""Two gloo processes under torchrun, on loopback."""

import io
import json
import socket
from pathlib import Path

import pytest
import torch

from avalanche_esn_muc import TemperaturePoolPlugin, load_model
from avalanche_esn_muc.benchmarks import SplitImageFolder
from avalanche_esn_muc.muc.importance import compute_summed_importance
from tests.support import (
    METHODS,
    load_images_and_labels,
    make_strategy,
    start_python,
    wait_for_output,
    write_backbone,
    write_image_directory,
)
from tests.training.distributed_job import VARIANTS, make_evaluator, make_uneven_benchmark


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    write_image_directory(directory / "photos", "abcde", (("train", 5), ("test", 3)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        job = start_python(
            *launch, Path(__file__).with_name("distributed_job.py"), directory, write_backbone(directory / "vit")
        )
    (directory / "stdout.txt").write_text(wait_for_output(job))
    return directory


def load_rank_results(directory, name):
    return [torch.load(directory / f"{name}-{rank}.pt") for rank in range(2)]


def load_single_process_strategy(directory, method):
    strategy = make_strategy(method, evaluator=make_evaluator(io.StringIO()), **make_uneven_benchmark()[1])
    strategy.model.load_state_dict(load_rank_results(directory, method)[0]["state"])
    return strategy


@pytest.mark.parametrize("name", [*METHODS, *VARIANTS])
def test_ranks_are_identical_and_only_rank_zero_logs(directory, name):
    first, second = load_rank_results(directory, name)
    for part in ("state", "importance", "metrics"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0, equal_nan=True)
    assert (
        "Top1_Acc_Stream" in (directory / f"{name}-0.log").read_text() and not (directory / f"{name}-1.log").read_text()
    )


@pytest.mark.parametrize("method", METHODS)
def test_metrics_match_single_process_evaluation(directory, method):
    actual, expected = (
        load_rank_results(directory, method)[0]["metrics"],
        load_single_process_strategy(directory, method).eval(make_uneven_benchmark()[0].test_stream),
    )
    names = [name for name in expected if not name.startswith(("Accuracy_Matrix", "Final_Forgetting"))]
    assert len(names) == 8
    assert [actual[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-4)


def test_encoding_is_sharded(directory):
    counts = [rank["encoded"] for rank in load_rank_results(directory, "esn")]
    # For a batch of one image, the rank with an empty shard also encodes it, once per test experience.
    assert sum(counts) == 84 + 2 and abs(counts[0] - counts[1]) <= 2


def test_temperature_uses_images_of_all_ranks(directory):
    strategy = load_single_process_strategy(directory, "esn")
    actual, strategy.adapted_dataset = strategy.model.temperatures, make_uneven_benchmark()[0].train_stream[1].dataset
    TemperaturePoolPlugin().after_training_exp(strategy)
    assert strategy.model.temperatures == actual


def test_importance_uses_images_of_all_ranks(directory):
    model, first = (
        load_single_process_strategy(directory, "muc-mas").model.eval(),
        load_rank_results(directory, "muc-mas")[0]["earlier importance"],
    )
    sums = compute_summed_importance(
        model.extractor, model.heads[1], load_images_and_labels(make_uneven_benchmark()[0].train_stream[1])[0]
    )
    expected = {name: first[name] + total / 21 for name, total in sums.items()}
    torch.testing.assert_close(load_rank_results(directory, "muc-mas")[0]["importance"], expected)


@pytest.mark.parametrize("method", ["esn-plus", "muc-plus"])
def test_readout_statistics_count_each_image_once(directory, method):
    model = load_single_process_strategy(directory, method).model.eval()
    images, labels = load_images_and_labels(make_uneven_benchmark()[0].train_stream[1])
    features = model.readout.compute_features(model.forward_features(images))
    means = torch.stack([features[labels == label].mean(dim=0) for label in (3, 4, 5)])
    torch.testing.assert_close(model.readout.means[3:], means, atol=1e-4, rtol=1e-3)


def test_command_line_writes_one_run(directory):
    results, model = json.loads((directory / "run/results.json").read_text()), load_model(directory / "run")
    tests = SplitImageFolder(2, dataset_root=directory / "photos", eval_transform=model.eval_transform).test_stream
    accuracies = [
        (model(images).argmax(dim=1) == labels).double().mean().item()
        for images, labels in map(load_images_and_labels, tests)
    ]
    assert results["accuracy_matrix"][-1] == pytest.approx(accuracies) and results["hardware"]["processes"] == 2
    assert (directory / "stdout.txt").read_text().count("Final accuracy") == 1
