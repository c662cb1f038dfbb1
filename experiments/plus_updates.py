"""The accuracy of ESNPlus after twelve updates, compared with training once on the same images, in percent."""

from dataclasses import replace
from pathlib import Path

from avalanche_esn_muc.benchmarks.splits import ImagesByClass, merge_classes
from avalanche_esn_muc.runs.config import RunConfig
from experiments.common.cli import main
from experiments.common.experiment import define_metrics_table
from experiments.common.open_set import DATASETS, OpenSetRun, create_open_set_run
from experiments.common.protocols import Result

UPDATE_COUNT = 12


def split_all_classes(images: ImagesByClass) -> list[ImagesByClass]:
    """Deal the images of every class out to `UPDATE_COUNT` stages."""
    stages = [
        {name: sources[index::UPDATE_COUNT] for name, sources in images.items() if len(sources) > index}
        for index in range(UPDATE_COUNT)
    ]
    return [stage for stage in stages if stage]


def split_single_classes(images: ImagesByClass) -> list[ImagesByClass]:
    """Create a first stage and updates of one class, which alternate between a new class and half of a known one."""
    first_stage, updates = dict(images), []
    for index, name in enumerate(list(images)[:: max(2, len(images) // UPDATE_COUNT)][:UPDATE_COUNT]):
        sources = first_stage.pop(name)
        if index % 2:
            first_stage[name], sources = sources[::2], sources[1::2]
        updates.append({name: sources})
    return [first_stage, *updates]


def measure_updates(config: RunConfig, run_directory: Path, cache_directory: Path) -> Result:
    run = OpenSetRun(config, cache_directory)
    images, result = merge_classes(run.stages), run.describe()
    schedules = {
        "once": [images],
        "single_classes": split_single_classes(images),
        "all_classes": split_all_classes(images),
    }
    for name, stages in schedules.items():
        run.reset()
        run.train(stages)
        result[name] = run.compute_accuracies(run.model.readout, run.compute_outputs(run.known_images))
    return result


RUNS = {
    label: replace(create_open_set_run("esn-plus", DATASETS[label]).create_variant("updates"), execute=measure_updates)
    for label in ("CIFAR-100", "5-Datasets")
}
COLUMNS = {
    f"{label}{suffix}": lambda result, name=name, key=key: result[name][key]
    for key, suffix in (("accuracy", ""), ("readout_accuracy", ", readout only"))
    for name, label in (("once", "once"), ("single_classes", "one class per update"), ("all_classes", "all classes"))
}
EXPERIMENT = define_metrics_table(__doc__, RUNS, COLUMNS)


if __name__ == "__main__":
    main(EXPERIMENT, __file__)
