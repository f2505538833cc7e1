from tools import performance_page


def test_the_page_shows_the_committed_results():
    written = (performance_page.DOCS / "performance.md").read_text()
    assert performance_page.page() == written, "run `make report`"
