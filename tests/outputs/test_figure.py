import io

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import wsi_engine
from tests.support.synthetic import COLOURS, picture, write_tiff
from wsi_engine.cli.app import app
from wsi_engine.errors import UsageError


@pytest.fixture(scope="module")
def result(tmp_path_factory, colour_model):
    folder = tmp_path_factory.mktemp("figure")
    pixels = picture(2000, 600, ("normal", (256, 64, 1792, 512)), ("in_situ", (1024, 192, 1536, 384)))
    return wsi_engine.run(write_tiff(folder / "s.tif", pixels, mpp=(0.5, 2.0)), model=colour_model, output=folder)


@pytest.mark.parametrize(("opacity", "colour"), [(0, COLOURS["in_situ"]), (1, (253, 231, 37))])
def test_tissue_heatmap_and_scale_bar_agree_in_a_crop(result, opacity, colour):
    figure, content = result.figure(crop=(768, 100, 1792, 450), opacity=opacity, width_mm=101.6, dpi=100), io.BytesIO()
    figure.savefig(content, format="png")
    pixels, axes = np.asarray(Image.open(content))[..., :3].astype(int), figure.axes[0]
    assert pixels.shape[1] == 400 and figure.axes[1].get_ylabel() == "Probability of carcinoma"
    rows, columns = np.nonzero(np.abs(pixels[:, :320] - colour).max(axis=2) < 25)
    px_per_um = axes.bbox.width / 512
    assert np.array([columns.min() - 8, np.ptp(columns), np.ptp(rows)]) / px_per_um == pytest.approx(
        [128, 256, 384], abs=6
    )
    bar_px = (pixels[-40:, :300].max(axis=2) < 20).sum(axis=1).max()
    assert axes.texts[0].get_text() == "100 µm" and bar_px == pytest.approx(100 * px_per_um, abs=2)


@pytest.mark.parametrize(("suffix", "mark"), [("png", b"PNG"), ("svg", b"Probability of in situ"), ("pdf", b"%PDF")])
def test_the_command_writes_each_format(result, tmp_path, suffix, mark):
    file = tmp_path / f"figure.{suffix}"
    arguments = ["figure", str(result.output), "-o", str(file), "--class", "in_situ", "--dpi", "50"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert mark in file.read_bytes()


def test_wrong_calls(result):
    wrong = {
        "Choose one of": {"name": "x"},
        "none of the slide": {"crop": (3000, 0, 4000, 9)},
        "opacity": {"opacity": 2},
    }
    for cause, arguments in (wrong | {"megapixels": {"dpi": 2400}}).items():
        with pytest.raises(UsageError, match=cause):
            result.figure(**arguments)
