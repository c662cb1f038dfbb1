"""Synthetic result files."""

DATA_IMAGE_COUNT, SVHN_IMAGE_COUNT = 60_000, 73_257


def save_result(store, run, accuracy, size="full", seed=0, data=None, ood=None):
    """Save a two-stage result of `run` whose final accuracy is `accuracy`. `data` and `ood` are (name, image count)."""
    data = data or (run.fields["data"], DATA_IMAGE_COUNT)
    ood = (ood or (run.fields["ood"], SVHN_IMAGE_COUNT)) if "ood" in run.fields else None
    datasets = {key: value and {"name": value[0], "images": value[1]} for key, value in (("data", data), ("ood", ood))}
    result = {
        "final_accuracy": accuracy,
        "final_forgetting": 0.9 - accuracy,
        "accuracy_matrix": [[0.9, 0], [accuracy, accuracy]],
        "settings": run.get_fields(size) | datasets | {"seed": seed},
    }
    store.save(run, size, seed, result)
