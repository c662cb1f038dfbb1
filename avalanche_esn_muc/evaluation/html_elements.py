"""The elements of a self-contained HTML report. A parameter is text, and is escaped, unless its name says HTML."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from avalanche_esn_muc.utils.files import write_atomically

BLUE, GRAY = "#2563eb", "#9ca3af"
VISIBLE_ROW_COUNT = 10

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; background: white; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin: 0 0 .3rem } h2 { margin: 1.8rem 0 .2rem } p { color: #4b5563; margin: 0 0 .6rem } img { max-width: 100% }
.summary { display: flex; flex-wrap: wrap; gap: 1rem 3rem; margin-top: 1rem }
.summary b { display: block; font-size: 1.8rem }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); column-gap: 3rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left; vertical-align: top } thead th { color: #4b5563; font-weight: 500 }
.ranking { width: 100%; table-layout: fixed } .ranking tr { border-bottom: 1px solid #e5e7eb }
.ranking :is(th, td):first-child { padding-left: 0 } .ranking .text { width: 36% }
.ranking .number { text-align: right }
.bar { display: block; padding-right: .3rem; background: linear-gradient(90deg, #bfdbfe var(--value), #f3f4f6 0) }
.loss { color: #b91c1c } .gain { color: #15803d } summary { cursor: pointer; color: #2563eb; padding: .3rem 0 }
.scroll { overflow-x: auto } .matrix :is(th, td) { text-align: right; white-space: nowrap }
.properties th { white-space: nowrap; padding-left: 0 }
.thumbnails { display: grid; grid-template-columns: repeat(auto-fill, minmax(8.5rem, 1fr)); gap: 1rem }
figure { margin: 0; font-size: 13px; line-height: 1.35 } figure small { display: block; color: #6b7280 }
figure img { width: 100%; aspect-ratio: 1; object-fit: contain; background: #f3f4f6; border: 1px solid #e5e7eb }
"""


def render_page(title: str, introduction: str, summary: Mapping[str, str], sections_html: Iterable[str]) -> str:
    """Return a page that starts with the values of `summary` in large type, each above its key."""
    tiles = "".join(f"<div><b>{escape(value)}</b>{escape(name)}</div>" for name, value in summary.items())
    body = "\n".join(sections_html)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{STYLE}</style></head><body>
<h1>{escape(title)}</h1><p>{escape(introduction)}</p><div class="summary">{tiles}</div>
{body}
</body></html>
"""


def write_page(path: Path, page_html: str) -> None:
    """Write a page atomically, replacing the bytes of file names that are not valid UTF-8."""
    write_atomically(path, page_html.encode(errors="replace"))


def render_section(heading: str, description: str, content_html: str = "") -> str:
    """Return a section with a heading and a paragraph above its content."""
    return f"<section><h2>{escape(heading)}</h2><p>{escape(description)}</p>{content_html}</section>"


def render_columns(*sections_html: str) -> str:
    """Arrange sections side by side if the window is wide enough."""
    return f'<div class="columns">{"".join(sections_html)}</div>'


def render_ranking(headers: Sequence[str], rows_html: Sequence[Sequence[str]], text_column_count: int = 1) -> str:
    """Return a table whose rows after the first `VISIBLE_ROW_COUNT` are collapsed.

    Args:
        headers: The column titles.
        rows_html: The cells of each row.
        text_column_count: The number of leading columns that are left-aligned. The others hold numbers.
    """

    def render_rows(rows: Iterable[Iterable[str]], tag: str = "td") -> str:
        return "".join(f"<tr>{''.join(render_cell(tag, *cell) for cell in enumerate(row))}</tr>" for row in rows)

    def render_cell(tag: str, column_index: int, content_html: str) -> str:
        return f'<{tag} class="{"text" if column_index < text_column_count else "number"}">{content_html}</{tag}>'

    header_html = f"<thead>{render_rows([map(escape, headers)], 'th')}</thead>"
    table_html = f'<table class="ranking">{header_html}{render_rows(rows_html[:VISIBLE_ROW_COUNT])}</table>'
    if collapsed_rows := rows_html[VISIBLE_ROW_COUNT:]:
        table_html += (
            f"<details><summary>{len(collapsed_rows)} more</summary>"
            f'<table class="ranking">{render_rows(collapsed_rows)}</table></details>'
        )
    return table_html


def render_properties(properties: Mapping[str, Any]) -> str:
    """Return a table of names and values, without the values that are None or empty dictionaries."""
    rows = (
        f"<tr><th>{escape(name)}</th><td>{escape(_format_value(value))}</td></tr>"
        for name, value in properties.items()
        if value not in (None, {})
    )
    return f'<table class="properties">{"".join(rows)}</table>'


def render_figure(figure: Figure, alt_text: str) -> str:
    """Embed `figure` as an SVG image."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return render_image(svg.getvalue(), "image/svg+xml", alt_text)


def render_image(content: bytes, media_type: str, alt_text: str) -> str:
    """Embed an encoded image as a data URL."""
    return f'<img alt="{escape(alt_text)}" src="data:{media_type};base64,{base64.b64encode(content).decode()}">'


def _format_value(value: Any) -> str:
    return ", ".join(f"{key}: {item}" for key, item in value.items()) if isinstance(value, dict) else str(value)
