import os
import shutil

import pytest
from playwright.sync_api import expect

import wsi_engine
from tests.support.browser import browser, overflows, visit  # noqa: F401
from tests.support.synthetic import corrupt_tile, glass, lesion_slide, picture, write_svs, write_tiff
from wsi_engine.outputs.pages.index import write_index
from wsi_engine.summary import NOTICE, Summary

# ruff: noqa: F811 (imported fixtures)

BY_SEVERITY = ["invasive", "in_situ", "cut", "broken", "speck", "benign", "blank", "normal", "notes"]


@pytest.fixture(scope="module")
def output(tmp_path_factory, colour_model):
    slides, output = tmp_path_factory.mktemp("private-folder"), tmp_path_factory.mktemp("results")
    for label in ("normal", "benign", "in_situ", "invasive"):
        lesion_slide(slides / f"{label}.svs", label)
    corrupt_tile(lesion_slide(slides / "cut.svs", "normal"), 0, 600, 600)
    write_svs(slides / "speck.svs", picture(900, 900, ("normal", (0, 0, 768, 768)), ("invasive", (128, 128, 256, 256))))
    write_svs(slides / "blank.svs", glass(900, 900))
    lesion_slide(slides / "broken.svs", mpp=None)
    (slides / "notes.txt").write_text("not a slide")
    wsi_engine.run_many(slides, model=colour_model, output=output)
    return output


def names(page):
    return [name.split(".")[0] for name in page.locator("td.name").all_inner_texts()]


def test_most_severe_first_and_failures_with_reasons(visit, output):
    page = visit(output / "index.html")
    assert names(page) == BY_SEVERITY
    rows = dict(zip(BY_SEVERITY, page.locator("tbody tr").all(), strict=True))
    expect(rows["invasive"].locator(".result")).to_have_text("invasive whole slide")
    expect(rows["broken"]).to_contain_text("--default-mpp")
    expect(rows["broken"].locator("a")).to_have_count(0)
    expect(rows["cut"]).to_contain_text("incomplete: no label")
    assert rows["cut"].locator(".number").all_inner_texts() == [""] * 3
    expect(rows["speck"]).to_contain_text("needs review")
    expect(rows["speck"]).to_contain_text(
        "scored as carcinoma, but too little or too unsurely for the label. Possibly invasive (0.016 mm²)"
    )
    expect(rows["invasive"].locator("img")).to_have_js_property("naturalWidth", 224)
    expect(page.locator("header")).to_contain_text(NOTICE)
    assert "private-folder" not in (output / "index.html").read_text()


def test_a_carcinoma_that_needs_review_says_why(visit, colour_model, tmp_path):
    patches = (("normal", (0, 0, 896, 896)), ("in_situ", (0, 0, 384, 384)), ("invasive", (640, 640, 768, 768)))
    wsi_engine.run(write_svs(tmp_path / "a.svs", picture(900, 900, *patches)), model=colour_model, output=tmp_path)
    row = visit(tmp_path / "index.html").locator("tbody tr")
    expect(row).to_contain_text("needs review")
    expect(row.locator(".note")).to_have_text("The kind of lesion is a close call. Possibly invasive (0.016 mm²).")
    page = visit(tmp_path / "a" / "report.html")
    expect(page.locator(".review li")).to_contain_text("Possibly invasive (0.016 mm²). See region 2.")


def test_sorts_filters_and_remembers(visit, output):
    page = visit(output / "index.html")
    page.get_by_role("button", name="Slide").click()
    assert names(page) == sorted(BY_SEVERITY)
    for _ in range(2):
        page.get_by_role("button", name="Lesion mm²").click()
    assert names(page)[:2] == ["normal", "speck"] and set(names(page)[5:]) == {"cut", "broken", "blank", "notes"}
    page.get_by_role("radio", name="needs review").check()
    assert names(page) == ["speck", "cut"]
    page.fill("#search", "SPÉCK normal")
    expect(page.locator("#count")).to_have_text("1 of 9 files.")
    page.get_by_role("link", name="speck.svs").click()
    expect(page.locator("h1")).to_have_text("speck.svs")
    page.go_back()
    page.reload()
    assert names(page) == ["speck"]


def test_a_search_for_a_result_finds_that_result(visit, output):
    page = visit(output / "index.html")
    searches = {"carcinoma": ["invasive", "in_situ"], "needs review": ["cut", "speck"], "IN-situ": ["in_situ"]}
    for search, found in (searches | {"invasive": ["invasive"], "": BY_SEVERITY}).items():
        page.fill("#search", search)
        assert names(page) == found
    page.get_by_role("radio", name="any carcinoma").check()
    assert names(page) == ["invasive", "in_situ"]


def test_on_a_phone_after_moving(visit, output, tmp_path):
    page = visit(shutil.copytree(output, tmp_path / "moved #1") / "index.html", (360, 740))
    assert not overflows(page)
    page.get_by_role("link", name="invasive.svs").click()
    assert "moved%20%231/invasive/report.html" in page.url


def test_names_stay_text_and_links_work(visit, colour_model, tmp_path):
    awkward = ["<b>{{x}}", "<!--<script>", "a#b", "50%41?", "é 標本", "javascript:alert(1)", "back\\slash"]
    awkward += ["a<", "a</script>", "other/a#b", os.fsdecode(b"caf\xe9")]
    field = write_tiff(tmp_path / "field.tif", picture(256, 256, ("benign", (0, 0, 256, 256))), tile=None)
    for name in awkward:
        (path := tmp_path / "slides" / f"{name}.tif").parent.mkdir(exist_ok=True)
        shutil.copy(field, path)
    wsi_engine.run_many(tmp_path / "slides", model=colour_model, output=tmp_path / "out")
    page = visit(tmp_path / "out" / "index.html")
    links = page.eval_on_selector_all("td.name a", "all => all.map(each => [each.textContent, each.href])")
    assert {text for text, _ in links} == {f"{name}.tif" for name in [*awkward[:-1], "caf\\udce9"]}
    assert len({href for _, href in links}) == len(awkward)
    for text, href in links:
        page.goto(href)
        assert page.locator("h1").text_content() == text.split("/")[-1]


def test_five_thousand_slides_draw_only_what_is_in_sight(visit, output):
    normal, invasive = (Summary.read(output / name).model_copy(update={"files": {}}) for name in ("normal", "invasive"))
    summaries = {
        output / str(number): (invasive if number == 4321 else normal).model_copy(update={"slide": f"/s/{number}.svs"})
        for number in range(5000)
    }
    write_index(summaries, output / "many.html")
    assert (output / "many.html").stat().st_size < 1_500_000
    page = visit(output / "many.html")
    drawn = len(names(page))
    assert names(page)[0] == "4321" and drawn <= 120
    page.keyboard.press("End")
    expect(page.locator("tbody tr").nth(drawn)).to_be_attached()
    page.fill("#search", "4999")
    assert names(page) == ["4999"]


def test_the_way_back_leads_to_the_same_row(visit, output, tmp_path):
    normal, folder = Summary.read(output / "normal"), shutil.copytree(output / "normal", tmp_path / "120")
    summaries = {
        tmp_path / str(number): normal.model_copy(
            update={"slide": f"/s/{number}.svs"} | ({} if number == 120 else {"files": {}})
        )
        for number in range(200)
    }
    write_index(summaries, tmp_path / "index.html")
    page = visit(tmp_path / "index.html")
    page.evaluate("drawMore(100)")
    for go_back in (page.go_back, page.get_by_role("link", name="All slides").click):
        page.get_by_role("link", name="120.svs").click()
        page.wait_for_url((folder / "report.html").as_uri())
        go_back()
        expect(page.get_by_role("link", name="120.svs")).to_be_in_viewport()


def test_without_slides(visit, tmp_path):
    write_index({}, tmp_path / "index.html")
    expect(visit(tmp_path / "index.html").locator("#count")).to_have_text("0 files.")
