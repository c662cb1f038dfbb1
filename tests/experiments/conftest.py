import pytest


@pytest.fixture(autouse=True)
def skip_html_report(monkeypatch):
    """Rendering the report's plots takes longer than a smoke run, and no experiment reads it."""
    monkeypatch.setattr("avalanche_esn_muc.runs.runner.render_report", lambda results: "")
