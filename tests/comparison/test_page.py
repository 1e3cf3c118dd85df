"""compare.py's page, in a browser."""

import shutil
from pathlib import Path

import pytest
import tiny

from compare import CompareOptions, compare
from surefit.comparison import page as module

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]
LABELS = ["lighthouse", "harbour", "등대지기", "смотритель", "weather", "supplies"]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as tools:
        yield tools.chromium.launch(executable_path=CHROMIUM)


def opened(browser, size, wrong, width=1200, label=lambda at: LABELS[at % 6]):
    """`wrong` has the rows that each system gets wrong."""
    rows = [{"prompt": f"Entry {at} of the (log)", "completion": label(at)} for at in range(size)]
    for name, own in wrong.items():
        said = ({"prediction": f"{name} says no" if at in own else label(at)} for at in range(size))
        tiny.write_rows(Path(f"{name}.jsonl"), list(said))
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    compare([f"{name}.jsonl" for name in wrong], CompareOptions(validation_file=data))
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(Path("comparison/report.html").absolute().as_uri())
    return page


def listed(page):
    return page.inner_text("#count"), page.locator("article:not([hidden])").count()


THREE = {"base": range(50), "red": range(30, 650), "blue": range(600, 1300)}


def test_each_list_has_the_rows_that_the_table_counts_also_after_back(browser):
    page = opened(browser, 1400, THREE)
    buttons = page.locator("table button")
    assert buttons.all_inner_texts() == ["30", "600", "50", "700"]
    for button in buttons.all():
        button.click()
        assert listed(page) == (f"{button.inner_text()} rows", int(button.inner_text()))
    page.go_back()
    assert (page.input_value("[name=kind]"), listed(page)) == ("won", ("50 rows", 50))

    page.select_option("[name=kind]", "same")
    assert listed(page) == ("650 rows", 650)
    Path("elsewhere.html").write_text("<p>elsewhere")
    page.goto(Path("elsewhere.html").absolute().as_uri())
    page.go_back()
    assert (page.input_value("[name=model]"), page.input_value("[name=kind]")) == ("2", "same")
    assert listed(page) == ("650 rows", 650)


def test_a_search_is_of_one_model_and_marks_what_it_finds(browser):
    page = opened(browser, 1400, THREE)
    page.fill("[name=search]", "  ENTRY 649  of the (log ")
    assert listed(page) == ("1 found in 630 rows", 1)
    assert page.locator("mark").all_inner_texts() == ["Entry 649 of the (log"]
    for words, found in (("red says", 600), ("blue says", 0), ("base says", 0)):
        page.fill("[name=search]", words)
        assert listed(page)[1] == found == page.locator("mark").count()
    page.select_option("[name=within]", "first")
    assert listed(page)[1] == 30


def test_a_list_that_is_cut_says_so(browser, monkeypatch):
    monkeypatch.setattr(module, "MOST_ROWS", 20)
    page = opened(browser, 100, {"base": range(5), "red": range(5, 60)})
    page.select_option("[name=kind]", "lost")
    assert listed(page) == ("20 of 55 rows", 20)
    page.select_option("[name=kind]", "won")
    assert listed(page) == ("5 rows", 5)


def test_the_verdict_is_in_words_and_few_rows_look_less_firm(browser):
    many = opened(browser, 1800, {"base": range(536), "red": range(169, 536)})
    assert "79.6 % right against 70.2 %, very likely 8 to 11 points better" in many.inner_text(
        ".verdict.many"
    )
    few = opened(browser, 8, {"base": (), "red": range(7)})
    assert "red.jsonl is worse" in few.inner_text(".verdict.few") and "only 8 rows" in few.inner_text("body")


def test_nothing_is_clipped_on_a_phone(browser):
    overflows = "e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 1"
    clipped = f"all => all.filter(e => {overflows}).length"
    page = opened(browser, 60, {"base": range(30), "red": range(9)}, width=375)
    assert page.locator(".matrix").count() == 2
    assert page.eval_on_selector_all(".matrix", clipped) == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    long = opened(browser, 9, {"base": range(9), "red": ()}, 375, lambda at: "A step.\n" * 60 + f"#### {at}")
    assert long.eval_on_selector_all(".text", clipped) == 0
