"""The docs' examples run, and their links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.synthetic import lesion_slide

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The other pages' examples need a GPU, a hub, a cluster, a Prefect server or hours; their own tests run the commands.
PYTHON_PAGES = ["README.md", "docs/python.md", "docs/stain.md", "docs/tissue.md"]
SHELL_PAGES = ["README.md", "docs/batches.md", "docs/qupath.md"]
GIVEN = """
from tests.support.synthetic import picture
reference = image = picture(99, 99, ("benign", (9, 9, 90, 90)))
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def desk(tmp_path):
    """A folder with the files that the examples name."""
    (tmp_path / "slides").mkdir()
    for name in ("slide.svs", "slides/a.svs", "slides/b.svs"):
        lesion_slide(tmp_path / name, mpp=0.5)
    outline = {"type": "Polygon", "coordinates": [[[200, 200], [900, 200], [900, 900], [200, 200]]]}
    (tmp_path / "slide.geojson").write_text(json.dumps({"type": "Feature", "geometry": outline}))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"cwd": tmp_path, "env": os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}, "check": True}


@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_python_examples_run(desk, page):
    examples = blocks(page, "python")
    assert examples
    subprocess.run([sys.executable, "-c", GIVEN + "\n".join(examples)], **desk)


@pytest.mark.parametrize("page", SHELL_PAGES)
def test_commands_run(desk, page):
    commands = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("wsi-engine ")]
    assert commands
    subprocess.run(["bash", "-ec", "\n".join(commands)], **desk)


def test_the_tutorial_runs_from_top_to_bottom(desk):
    steps = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)
    for language, code in steps:
        subprocess.run(["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code], **desk)
    for name in ("slide/report.html", "slide/regions.geojson", "import-into-qupath.groovy"):
        assert (desk["cwd"] / "results" / name).exists()
    assert len((desk["cwd"] / "cohort/slides.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\(([^)\s:]+)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert heading in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
