"""The API reference is generated from the docstrings."""

import runpy
from pathlib import Path

import pytest

GENERATOR = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "generate_api.py"))
GOOGLE_STYLE = """Add.

    Args:
        a, b: The terms: two
            numbers.
    """
NUMPY_STYLE = """Add.

    Parameters
    ----------
    a, b
        The terms: two
        numbers.
    """


@pytest.mark.parametrize("docstring", [GOOGLE_STYLE, NUMPY_STYLE])
def test_both_docstring_styles_give_the_same_list(docstring):
    expected = ["Add.", "**Parameters**", "- `a`, `b`: The terms: two numbers."]
    assert list(GENERATOR["render_docstring"](docstring)) == expected


def test_the_page_is_current():
    is_current = GENERATOR["API_PAGE"].read_text(encoding="utf-8") == GENERATOR["render_page"]()
    assert is_current, "Run `uv run python scripts/generate_api.py`."
