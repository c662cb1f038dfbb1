"""The API reference matches the docstrings."""

import avalanche_esn_muc
from docs import generate_api


def test_api_reference_is_current_and_complete():
    page = generate_api.render_page()
    assert generate_api.PAGE_PATH.read_text(encoding="utf-8") == page, "run `python -m docs.generate_api`"
    assert [name for name in avalanche_esn_muc.__all__ if f"### `{name}`\n" not in page] == []
