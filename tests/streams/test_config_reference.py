from docs.config_reference import PAGE, render


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == render(), "run: uv run python -m docs.config_reference"
