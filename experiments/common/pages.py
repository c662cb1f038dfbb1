"""Generated blocks of Markdown pages."""

import re
from collections.abc import Mapping, Sequence


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def replace_blocks(page_text: str, blocks: Mapping[str, str]) -> str:
    """Replace the text between `<!-- name -->` and the next `<!-- end -->` with `blocks[name]`, for each name."""

    def replace_block(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{blocks[match[1]]}<!-- end -->" if match[1] in blocks else match[0]

    return re.sub(r"<!-- (?!end)([\w-]+) -->\n.*?<!-- end -->", replace_block, page_text, flags=re.DOTALL)
