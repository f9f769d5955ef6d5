from scripts.document_ops import PAGE, page


def test_the_page_of_ops_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python scripts/document_ops.py"
