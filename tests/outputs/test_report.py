import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import wsi_engine
from tests.support.browser import browser, overflows, screenshot, visit  # noqa: F401
from tests.support.colour_model import write_colour_model
from tests.support.results import run
from tests.support.synthetic import corrupt_tile, glass, lesion_slide, picture, write_svs, write_tiff
from wsi_engine.model import GRAPH_FILE
from wsi_engine.outputs.colours import class_colours
from wsi_engine.summary import NOTICE

# ruff: noqa: F811 (imported fixtures)

SIZE = (3001, 1703)
INVASIVE = (2560, 1280, 2944, 1664)
"""In the far corner, where any drift is greatest."""
BENIGN = (256, 256, 768, 640)
SPECK = (1280, 1024, 1408, 1152)
PATCHES = (("normal", (128, 128, *SIZE)), ("invasive", INVASIVE), ("benign", BENIGN), ("in_situ", SPECK))


def page_of(summary):
    return Path(summary.output, "report.html")


@pytest.fixture(scope="module")
def summary(tmp_path_factory, colour_model):
    folder = tmp_path_factory.mktemp("private-folder")
    return run(write_svs(folder / "case.svs", picture(*SIZE, *PATCHES)), colour_model, folder / "results")


def on_screen(page, box, size=SIZE):
    """Where a box of slide pixels lies in the viewer, going by the picture of the tissue alone."""
    whole, viewer = (
        page.eval_on_selector(name, "element => element.getBoundingClientRect().toJSON()")
        for name in ("#picture", "#viewer")
    )
    scale = np.array([whole["width"], whole["height"]]) / size
    return np.array(box) * np.tile(scale, 2) + [whole["x"] - viewer["x"], whole["y"] - viewer["y"]] * 2


def extent(mask):
    columns, rows = (np.flatnonzero(mask.sum(axis=axis) > 25) for axis in (0, 1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])


def near(pixels, colour, tolerance):
    return np.abs(pixels - colour).max(axis=2) <= tolerance


def viewer_at(page, opacity):
    page.fill("#opacity", str(opacity))
    return screenshot(page.locator("#viewer"))


def assert_lined_up(page, colour, tolerance_px):
    page.uncheck("#lines")
    page.evaluate("document.querySelector('#selection').remove()")
    bare = viewer_at(page, 0)[:-6, :-6]  # the overview's last row and column can be dark
    tissue, heat = extent(near(bare, (112, 55, 135), 30)), extent(near(viewer_at(page, 1), colour, 6))
    assert (tissue[2:] - tissue[:2]).min() > 50
    assert np.abs(tissue - heat).max() <= tolerance_px


@pytest.mark.parametrize("zoomed", [False, True])
def test_heatmap_lines_up_with_the_tissue(visit, summary, zoomed):
    page = visit(page_of(summary))
    if zoomed:
        page.get_by_label("Go to region 1").click()
    assert_lined_up(page, class_colours(summary.model)["invasive"], 3 if zoomed else 2)


def test_heatmap_lines_up_where_pixels_are_not_square(visit, colour_model, tmp_path):
    pixels = picture(2903, 701, ("normal", (256, 64, 2903, 701)), ("invasive", (2048, 448, 2816, 640)))
    summary = run(write_tiff(tmp_path / "wide.tif", pixels, mpp=(0.5, 2.0)), colour_model, tmp_path / "out")
    page = visit(page_of(summary))
    left, top, right, bottom = on_screen(page, (2048, 448, 2816, 640), (2903, 701))
    assert right - left == pytest.approx(bottom - top, abs=1)
    assert_lined_up(page, class_colours(summary.model)["invasive"], 2)


def test_says_the_label_and_why(visit, summary):
    page = visit(page_of(summary))
    expect(page.locator(".label")).to_have_text("invasive whole slide")
    expect(page.locator(".verdict")).to_contain_text("region 1, of 0.15 mm²")
    expect(page.locator(".verdict")).to_contain_text("Score 0.")
    assert page.locator("#votes .chosen").inner_text().split()[:2] == ["invasive", "9"]
    assert page.locator("#areas tr", has_text="benign").inner_text().split()[1] == "0.20"
    rows = [row.split() for row in page.locator("#regions tbody tr").all_inner_texts()]
    assert [(row[1], row[-1]) for row in rows] == [("invasive", "decides"), ("benign", "1.00"), ("in", "small")]
    expect(page.locator("header")).to_contain_text(NOTICE)


def test_says_how_confidence_and_accuracy_were_measured(visit, slide, tmp_path):
    accuracy = {"Set A: accuracy": 0.75, "Set B: accuracy": 0.5, "Set A: AUC": 0.9612, "found, of 3": 2}
    model = write_colour_model(tmp_path / "model", accuracy=accuracy)
    page = visit(page_of(run(slide, model, tmp_path / "results")))
    expect(page.locator("#regions")).to_contain_text("over the region's surest 0.04 mm².")
    tables = [" ".join(text.split()) for text in page.locator("#accuracy table").all_inner_texts()]
    assert tables == ["Set A Accuracy 0.75 AUC 0.961", "Set B Accuracy 0.5", "Found 2 of 3"]


def test_is_one_file_that_names_no_folder(visit, summary, tmp_path):
    text = page_of(summary).read_text()
    assert "private-folder" not in text and "pytest" not in text
    page = visit(Path(shutil.copy(page_of(summary), tmp_path)), java_script_enabled=False)
    left, top, right, bottom = on_screen(page, INVASIVE).astype(int)
    tinted = screenshot(page.locator("#viewer"))[top + 30 : bottom - 5, left + 30 : right - 5].mean(axis=(0, 1))
    colour = np.array(class_colours(summary.model)["invasive"])
    assert tinted == pytest.approx(colour * 0.4 + np.array([112, 55, 135]) * 0.6, abs=6)
    expect(page.get_by_role("button", name="Zoom in")).to_be_hidden()


def test_class_switch_and_readout(visit, summary):
    page = visit(page_of(summary))
    page.uncheck("#lines")
    page.get_by_role("radio", name="benign").check()
    expect(page.locator("#ramp")).to_contain_text("Probability of benign")
    box = on_screen(page, BENIGN)
    assert extent(near(viewer_at(page, 1), (253, 231, 37), 12)) == pytest.approx(box, abs=2)
    page.locator("#viewer").hover(position={"x": box[0] + 20, "y": box[1] + 20})
    expect(page.locator("#readout")).to_have_text("benign 1.00")
    page.locator("#viewer").hover(position={"x": 10, "y": 10})
    expect(page.locator("#readout")).to_be_hidden()


def test_pan_zoom_and_a_true_scale_bar(visit, summary):
    page = visit(page_of(summary))
    viewer, start = page.locator("#viewer").bounding_box(), on_screen(page, SPECK)
    x, y = (start[:2] + np.array([viewer["x"], viewer["y"]])).round()
    page.mouse.move(x, y)
    page.mouse.wheel(0, -150)
    expect(page.locator("#viewer")).to_have_class("zoomed")
    page.mouse.dblclick(x, y)
    zoomed = on_screen(page, SPECK)
    assert zoomed[:2] == pytest.approx(start[:2], abs=3)
    assert zoomed[2] - zoomed[0] > 2.5 * (start[2] - start[0])
    length, unit = page.locator("#ruler text").text_content().split()
    bar_px = page.eval_on_selector("#ruler rect", "bar => bar.getBoundingClientRect().width")
    assert unit == "µm" and bar_px == pytest.approx(float(length) / 128 * (zoomed[2] - zoomed[0]), abs=1)

    page.mouse.down()
    page.mouse.move(x + 60, y - 40)
    page.mouse.up()
    page.keyboard.press("ArrowRight")
    assert on_screen(page, SPECK) - zoomed == pytest.approx([60 - 80, -40] * 2, abs=1)
    page.get_by_role("button", name="Fit").click()
    assert on_screen(page, SPECK) == pytest.approx(start, abs=0.5)


def test_a_click_goes_to_a_region_or_a_tile(visit, summary):
    page = visit(page_of(summary))
    viewer = page.locator("#viewer").bounding_box()
    for target in (
        page.get_by_label("Go to region 3"),
        page.locator("figure", has_text="region 3").get_by_text("Show on"),
    ):
        page.get_by_role("button", name="Fit").click()
        target.click()
        left, top, right, bottom = on_screen(page, SPECK)
        assert (left + right, top + bottom) == pytest.approx((viewer["width"], viewer["height"]), abs=4)
        assert right - left > 150
        expect(page.locator("#viewer")).to_be_in_viewport(ratio=0.99)


def test_every_doubted_region_has_a_number_and_a_close_up(visit, colour_model, tmp_path):
    specks = [("invasive", (x, y, x + 128, y + 128)) for x in range(128, 1400, 256) for y in (640, 896)]
    benign = [("benign", (x, 128, x + 256, 384)) for x in range(0, 1400, 384)]
    pixels = picture(1536, 1152, ("normal", (0, 0, 1536, 1100)), *specks, *benign)
    page = visit(page_of(run(write_svs(tmp_path / "s.svs", pixels), colour_model, tmp_path / "out")))
    doubted = page.locator(".review button").all_inner_texts()
    assert sorted(map(int, doubted)) == list(range(5, 15))
    for number in doubted:
        assert page.locator(f"figure[data-region='{number}']").count() == 1
        assert page.locator(f"g[data-region='{number}'] text").is_visible()
    page.locator(".review button", has_text="14").click()
    marked = page.eval_on_selector_all(".selected", "all => all.map(each => each.localName + each.dataset.region)")
    assert sorted(marked) == ["button14", "figure14", "g14", "path14", "tr14"]
    page.locator("#regions h2").evaluate("heading => heading.scrollIntoView()")
    expect(page.locator("tr.selected")).to_be_in_viewport()


def test_zooms_after_loading_in_a_hidden_frame(visit, summary, tmp_path):
    shutil.copy(page_of(summary), tmp_path)
    (tmp_path / "outer.html").write_text(
        "<iframe src=report.html width=1200 height=700 style='display: none'></iframe>"
    )
    page = visit(tmp_path / "outer.html")
    frame = page.frames[1]
    frame.evaluate("draw()")
    page.eval_on_selector("iframe", "frame => frame.style.display = ''")
    frame.get_by_role("button", name="Zoom in").click()
    assert float(frame.get_attribute("#view", "viewBox").split()[0]) > 0


def test_close_ups_cover_every_leading_region_at_full_detail(visit, tmp_path):
    model = write_colour_model(tmp_path / "model", mpp=2.0, tile_width_px=64, tile_height_px=64, overlap=0.5)
    pixels = picture(1500, 1200, ("normal", (0, 0, 1500, 1100)), ("invasive", (0, 0, 768, 640)), ("benign", SPECK))
    page = visit(page_of(run(write_svs(tmp_path / "s.svs", pixels), model, tmp_path / "out")))
    assert page.eval_on_selector_all("figure img", "all => all.map(each => each.naturalWidth)") == [128] * 6
    expect(page.locator("figure").first).to_contain_text(re.compile(r"invasive (1\.00|0\.9\d)"))
    expect(page.locator("figure").last).to_contain_text(re.compile("benign.*region 2", re.DOTALL))
    corners = np.array([each.get_attribute("data-box").split()[:2] for each in page.locator("figure").all()], int)
    assert (np.abs(corners[:, None] - corners).max(axis=2) + 128 * np.eye(6)).min() >= 128
    page.get_by_label("Enlarge tile 1").click()
    expect(page.locator("dialog img")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()


def test_on_a_phone_and_on_paper(visit, summary):
    page = visit(page_of(summary), (360, 740), has_touch=True)
    assert not overflows(page)
    expect(page.locator(".label")).to_be_in_viewport()
    page.locator("#viewer").scroll_into_view_if_needed()
    box, before = page.locator("#viewer").bounding_box(), on_screen(page, SPECK)
    touch = page.context.new_cdp_session(page)
    for kind, spread in (("touchStart", 30), ("touchMove", 45), ("touchMove", 60), ("touchEnd", None)):
        points = [{"x": 180 + side * spread, "y": box["y"] + 130} for side in (-1, 1) if spread]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    after = on_screen(page, SPECK)
    assert after[2] - after[0] == pytest.approx(2 * (before[2] - before[0]), rel=0.05)
    page.evaluate("addEventListener('beforeprint', () => window.printed = view.getAttribute('viewBox'))")
    assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) in (2, 3)
    assert page.evaluate("printed === `0 0 ${width} ${height}` && zoom > 1")


def test_incomplete_is_never_reassuring(visit, colour_model, tmp_path):
    slide = corrupt_tile(lesion_slide(tmp_path / "cut.svs", "normal"), 0, 600, 600)
    summary = run(slide, colour_model, tmp_path / "out")
    page = visit(page_of(summary))
    expect(page.locator(".label")).to_have_text("incomplete: no label")
    verdict = page.locator("#verdict").inner_text()
    assert "Nothing here rules out a lesion" in verdict and "normal" not in verdict
    assert "invasive" not in page.locator("#areas").inner_text()  # not even as 0%
    expect(page.locator("#votes")).to_have_count(0)
    hatched = on_screen(page, (480, 480, 720, 720), (1500, 1200))
    assert extent(near(screenshot(page.locator("#viewer")), (0, 0, 0), 40)[:-60]) == pytest.approx(hatched, abs=6)
    assert str(tmp_path) not in page_of(summary).read_text()
    page.locator("#viewer").hover(position={"x": hatched[0] + 8, "y": hatched[1] + 8})
    expect(page.locator("#readout")).to_have_text("unreadable")


def test_incomplete_still_announces_a_carcinoma(visit, colour_model, tmp_path):
    summary = run(corrupt_tile(lesion_slide(tmp_path / "cut.svs"), 0, 400, 400), colour_model, tmp_path)
    page = visit(tmp_path / "index.html")
    page.get_by_role("radio", name="any carcinoma").check()
    expect(page.locator(".result")).to_contain_text("incomplete: no label, but invasive found")
    page.get_by_role("link", name="cut.svs").click()
    expect(page.locator(".label")).to_have_text("incomplete: no label, but invasive found")
    assert summary.label is None


def test_a_close_up_marks_what_only_level_0_lacks(visit, tmp_path):
    model = write_colour_model(tmp_path / "model", mpp=4.0, tile_width_px=96, tile_height_px=96)
    page = visit(page_of(run(corrupt_tile(lesion_slide(tmp_path / "s.svs"), 0, 600, 600), model, tmp_path / "out")))
    close_up = screenshot(page.locator("figure", has_text="hatched: unreadable").first.locator("img"))
    assert near(close_up, (0, 0, 0), 50).mean() > 0.1


def test_no_tissue_is_not_a_negative(visit, colour_model, tmp_path):
    page = visit(page_of(run(write_svs(tmp_path / "blank.svs", glass(1500, 1200)), colour_model, tmp_path / "out")))
    expect(page.locator(".label")).to_have_text("no tissue found")
    expect(page.locator("#verdict")).to_contain_text("not a negative result")
    expect(page.locator("#areas, #votes, figure")).to_have_count(0)


def test_one_image_tells_of_outvoted_carcinoma(visit, colour_model, tmp_path):
    pixels = picture(512, 384, ("normal", (0, 0, 512, 384)), ("invasive", (0, 0, 256, 128)))
    page = visit(page_of(run(write_tiff(tmp_path / "field.tif", pixels, tile=None), colour_model, tmp_path / "out")))
    expect(page.locator(".label")).to_have_text("normal one image needs review")
    expect(page.locator(".review")).to_contain_text("scored as carcinoma, but too little")


def test_a_region_of_interest_says_nothing_of_the_rest(visit, colour_model, slide, tmp_path):
    roi = tmp_path / "strip.geojson"
    roi.write_text(json.dumps({"type": "Polygon", "coordinates": [[[0, 0], [384, 0], [384, 1200], [0, 1200], [0, 0]]]}))
    summary = run(slide, colour_model, tmp_path / "out", roi=roi)
    page = visit(page_of(summary))
    expect(page.locator(".label")).to_have_text("normal region of interest only")
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"Only 2\d% of the slide's tissue"))
    expect(page.locator(".key")).to_contain_text("outside the region of interest")
    expect(page.locator("#quality")).to_contain_text("strip.geojson")
    assert str(tmp_path) not in page_of(summary).read_text()


def model_of(folder, classes, **changes):
    """The colour model, with invasive tissue as the last of these classes, and all other as the first."""
    write_colour_model(folder, classes=classes, lesion_classes=classes[-1:], **changes)
    model = onnx.load(folder / GRAPH_FILE)
    graph, spread = model.graph, np.eye(len(classes), dtype=np.float32)[[0, 0, 0, -1]]
    graph.node[-1].output[0] = "four"
    graph.node.append(onnx.helper.make_node("MatMul", ["four", "spread"], ["probabilities"]))
    graph.initializer.append(onnx.numpy_helper.from_array(spread, "spread"))
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(classes)
    onnx.save(model, folder / GRAPH_FILE)
    return folder


@pytest.mark.parametrize("count", [2, 9, 300])
def test_any_number_of_classes(visit, slide, tmp_path, count):
    classes = tuple(f"kind_{number}" for number in range(count))
    summary = run(slide, model_of(tmp_path / "model", classes, carcinoma_classes=()), tmp_path / "out")
    page = visit(page_of(summary), (390, 800))
    expect(page.locator(".label")).to_have_text(f"kind {count - 1} whole slide")
    expect(page.get_by_role("radio")).to_have_count(1 + min(count, 16))
    expect(page.get_by_role("radio", name="kind 0")).to_be_visible()
    assert len(set(class_colours(summary.model).values())) >= min(count, 100)
    assert_lined_up(page, class_colours(summary.model)[classes[-1]], 2)
    assert "carcinoma" not in page.locator("body").inner_text() and not overflows(page)


def test_names_stay_text(visit, tmp_path):
    nasty = "</script><b>{{7*7}}\"'<!--"
    model = model_of(tmp_path / "model", ("&amp;", nasty), carcinoma_classes=(), name=nasty, description=nasty)
    name = "<b>{{x}} #%41? é" + "W" * 80
    summary = run(lesion_slide(tmp_path / f"{name}.svs"), model, tmp_path / "out")
    page = visit(page_of(summary), (390, 800))
    expect(page.locator("h1")).to_have_text(f"{name}.svs")
    expect(page.locator(".label")).to_have_text(f"{nasty} whole slide")
    page.get_by_role("radio").last.check()
    expect(page.locator("#ramp")).to_contain_text(nasty)
    assert page.title().startswith(name) and not overflows(page)


def test_from_a_tile_store(visit, colour_model, slide, tmp_path):
    store = wsi_engine.tile(slide, model=colour_model, output=tmp_path / "stores")
    page = visit(page_of(run(store, colour_model, tmp_path / "out")))
    expect(page.locator("h1")).to_have_text("tiles.ome.zarr")
    expect(page.locator("#close-ups")).to_contain_text("as the tile store holds it")
