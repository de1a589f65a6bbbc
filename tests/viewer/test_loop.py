"""A pathologist's loop in a real browser: run, view, dismiss a false region, adapt, and run again."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

import wsi_engine
from tests.support.browser import browser, overflows, screenshot  # noqa: F401
from tests.support.colour_model import write_mistaken_model
from tests.support.synthetic import picture, write_svs
from tests.support.viewing import served
from wsi_engine.cli.app import app

# ruff: noqa: F811 (imported fixtures)

TRUE, FALSE, BENIGN = (256, 256, 640, 640), (1024, 256, 1280, 512), (896, 768, 1280, 1024)


def found(result):
    return [(region.label, round(region.bounds_px[0] / 128) * 128) for region in result.regions]


def test_the_whole_loop(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, normal = write_mistaken_model(tmp_path / "model", cell_px=16), ("normal", (128, 128, 1408, 1152))
    pixels = picture(6000, 1280, normal, ("invasive", TRUE), ("in_situ", FALSE), ("benign", BENIGN))
    pixels[320:384, 320:384:2] += 24  # too fine for the overview
    slides = [write_svs(tmp_path / "a.svs", pixels), write_svs(tmp_path / "b.svs", picture(1500, 1280, normal))]
    first = wsi_engine.run_many(slides, model=model, output="out")[0]
    assert found(first) == [("invasive", 256), ("invasive", 1024), ("benign", 896)]

    problems = []
    with served(tmp_path / "out") as (address, once), browser.new_page(viewport={"width": 1366, "height": 768}) as page:
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda each: each.url.startswith((address, once, "data:")) or problems.append(each.url))
        page.goto(once)
        page.get_by_role("link", name="a.svs").click()
        expect(page.locator("#finding")).to_have_text("3 findings")

        page.keyboard.press("h")
        page.eval_on_selector("footer", "place => { place.dataset.box = '320 320 384 384'; goTo(place) }")
        expect(page.locator("#tiles [href='tiles/1/1/1.jpg']")).to_be_attached()
        page.wait_for_load_state("networkidle")

        def stripes():
            seen = screenshot(page.locator("#viewer"))[..., 1]
            row = seen[len(seen) // 2, seen.shape[1] // 2 - 40 : seen.shape[1] // 2 + 40]
            return np.abs(row[2:] - row[:-2]).mean()

        assert any(stripes() > 6 for _ in range(20))
        page.eval_on_selector("#tiles", "tiles => tiles.style.display = 'none'")
        assert stripes() < 4

        page.get_by_label("Go to region 2").click()
        page.keyboard.press("d")
        expect(page.locator("tr[data-region='2']")).to_contain_text("dismissed")
        page.keyboard.type("oon")
        expect(page.locator("#finding")).to_contain_text("1 of 3: region")
        expect(page.locator("#finding")).to_contain_text("invasive")
        page.keyboard.type("nnc")
        expect(page.locator("#finding")).to_contain_text(re.compile("3 of 3: region 3, benign, .* · confirmed"))
        page.keyboard.press("u")
        expect(page.locator("#reviewed")).to_have_text("After review: invasive, 1 of 3 regions decided")

        page.keyboard.press("s")
        expect(page.locator("h1")).to_have_text("b.svs")
        expect(page.locator("#finding")).to_have_text("0 findings")
        page.keyboard.press("o")
        whole = page.locator("#picture").bounding_box()
        for at, (x, y) in enumerate([(300, 300), (600, 300), (600, 600), (300, 600), (300, 300)]):
            page.mouse.move(whole["x"] + x / 1500 * whole["width"], whole["y"] + y / 1280 * whole["height"])
            at or page.mouse.down()
        page.mouse.up()
        page.keyboard.press("1")
        expect(page.locator("#finding")).to_have_text("1 of 1: your outline · added as normal")
        drawn = page.eval_on_selector("#marks path", "path => { const b = path.getBBox(); return [b.x, b.y, b.width] }")
        assert drawn == pytest.approx([300] * 3, abs=6)
        page.set_viewport_size({"width": 360, "height": 740})
        assert not overflows(page)
        page.get_by_role("link", name="All slides").click()
        expect(page.locator(".reviewed")).to_have_text(
            ["After review: invasive, 1 of 3 regions decided", "After review: normal"]
        )
    assert not problems

    done = CliRunner().invoke(app, ["adapt", "out", "--model", str(model)], catch_exceptions=False)
    assert "1 before, 2 after, of 2" in done.stdout and "no better" in done.stdout
    second = wsi_engine.run(slides[0], model="models/colours-adapted-1", output="out")
    assert found(second) == [("invasive", 256), ("benign", 896)]
    assert second.regions[0].area_mm2 == pytest.approx(first.regions[0].area_mm2, rel=0.1)
