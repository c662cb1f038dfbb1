"""The examples in the README and the docs run as written, with substitutes for the downloads."""

import re
import shlex
from pathlib import Path

import pytest
from avalanche.benchmarks.classic import SplitCIFAR100
from torch.utils.data import Dataset

from avalanche_esn_muc import ESN, ESNModel, MUCLwF, MUCPlus
from avalanche_esn_muc.cli import main
from avalanche_esn_muc.utils.rng import fork_seeded_rng
from tests.support import make_image, make_tiny_vit, write_image_directory

REPOSITORY_ROOT = Path(__file__).parent.parent
EXAMPLE_PATTERN = re.compile(r"```(python|console)\n(.*?)```", re.DOTALL)
PAGES_WITH_EXAMPLES = [
    page
    for page in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
    if EXAMPLE_PATTERN.search(page.read_text())
]


class SmallCIFAR(Dataset):
    def __init__(self, *args, **kwargs):
        self.targets = list(range(100))

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return make_image(str(index)).resize((32, 32)), index


@pytest.fixture(autouse=True)
def substitute_downloads(tmp_path, monkeypatch, small_resnet, small_ridge):
    def load_tiny_backbone(name, vit_only):
        with fork_seeded_rng(name):
            return make_tiny_vit()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("avalanche.benchmarks.classic.ccifar100.get_cifar100_dataset", lambda _: [SmallCIFAR()] * 2)
    monkeypatch.setattr("torchvision.datasets.SVHN", SmallCIFAR)
    monkeypatch.setattr("avalanche_esn_muc.models.backbones._load_pretrained", load_tiny_backbone)
    for strategy_class in (ESN, MUCLwF, MUCPlus):
        monkeypatch.setattr(strategy_class, "EPOCHS", 2)
    write_image_directory(tmp_path, ["ant", "bee", "cat", "dog"], (("photos", 5),))
    write_image_directory(tmp_path, ["emu", "fox"], (("more-photos", 5),))
    write_image_directory(tmp_path, ["cat"], (("more-cats", 5),), first_index=10)
    write_image_directory(tmp_path, ["ant", "cat", "yak"], (("labeled", 2),), first_index=20)
    write_image_directory(tmp_path, ["unsorted"], (("", 3),))


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page):
    for language, code in EXAMPLE_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                prompt, program, *arguments = shlex.split(line)
                assert (prompt, program, main(arguments)) == ("$", "esn-muc", 0)


def test_error_for_default_cifar100_transforms_suggests_working_code():
    model = ESNModel()
    strategy = ESN(model=model)
    with pytest.raises(ValueError, match=r"\(3, 32, 32\)") as error:
        strategy.train(SplitCIFAR100(10).train_stream[0])
    benchmark = eval(str(error.value).splitlines()[-1].strip(), {"SplitCIFAR100": SplitCIFAR100, "model": model})
    strategy.train(benchmark.train_stream[0])
    assert [len(head.classes) for head in model.heads] == [10]
