"""Regenerate the tables and figures in the docs from the result files: python -m experiments.reproduction"""

from pathlib import Path

from experiments.claims import CLAIMS
from experiments.common.claims import render_claims
from experiments.common.experiment import SCRIPT_NAMES, load_experiment
from experiments.common.pages import replace_blocks
from experiments.common.results import ResultStore

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
PAGE_PATHS = [DOCS_DIRECTORY / name for name in ("reproduction.md", "performance.md", "plus.md")]


def get_figure_path(script_name: str) -> Path:
    return DOCS_DIRECTORY / "figures" / f"{script_name}.png"


def render_block(script_name: str, store: ResultStore) -> str:
    """Return the Markdown of one experiment: its title, command, table and any figure."""
    experiment = load_experiment(script_name)
    text = f"{experiment.title} `python -m experiments.{script_name}`\n\n{experiment.create_table(store).to_markdown()}"
    if get_figure_path(script_name).exists():
        text += f"\n![{experiment.title}](figures/{script_name}.png)\n"
    return text


def render_pages() -> dict[Path, str]:
    """Return the text of each page, with its generated blocks updated from the committed result files."""
    blocks = {script_name: render_block(script_name, ResultStore()) for script_name in SCRIPT_NAMES}
    blocks["claims"] = render_claims(CLAIMS, ResultStore())
    return {path: replace_blocks(path.read_text(encoding="utf-8"), blocks) for path in PAGE_PATHS}


def main() -> None:
    for script_name in SCRIPT_NAMES:
        if figure := load_experiment(script_name).create_plot(ResultStore()):
            get_figure_path(script_name).parent.mkdir(exist_ok=True)
            figure.savefig(get_figure_path(script_name), dpi=90, metadata={"Software": None})
    for path, text in render_pages().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
