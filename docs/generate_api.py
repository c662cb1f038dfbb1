"""Generate docs/api.md from the docstrings with griffe2md: python -m docs.generate_api"""

import re
from pathlib import Path

import griffe
from griffe2md import render_object_docs

import avalanche_esn_muc
from avalanche_esn_muc import benchmarks

PAGE_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Generated from the docstrings by `python -m docs.generate_api`.
"""
BASE_CLASS_PATHS = [
    "training.strategy.StagedStrategy",
    "muc.strategy.MUCStrategy",
    "models.staged_model.StagedModel",
    "models.heads.Prediction",
    "training.plugin.Plugin",
    "training.protocol.StrategyProtocol",
]
CONFIG = {
    "heading_level": 3,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_if_no_docstring": False,
    "show_bases": True,
    "inherited_members": False,
    "members_order": "source",
    "summary": False,
}


def render_page() -> str:
    """Return the reference of the public names and of their base classes, as Markdown."""
    package = griffe.load(avalanche_esn_muc.__name__, search_paths=[PAGE_PATH.parents[1]], docstring_parser="google")
    sections = {
        "`avalanche_esn_muc`": avalanche_esn_muc.__all__,
        "`avalanche_esn_muc.benchmarks`": [f"benchmarks.{name}" for name in benchmarks.__all__],
        "Base classes": BASE_CLASS_PATHS,
    }
    parts = [INTRODUCTION]
    for title, paths in sections.items():
        parts.append(f"## {title}\n")
        for member in (package[path] for path in paths):
            parts.append(render_object_docs(member.final_target if member.is_alias else member, CONFIG, format_md=True))
    # Type names link to pages of other libraries that do not exist here, and the code blocks are not examples.
    return re.sub(r"\[([^][]+)\]\(#[\w.]+\)", r"\1", "\n".join(parts)).replace("```python", "```py")


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
