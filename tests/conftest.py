import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.colour_model import write_colour_model
from tests.support.synthetic import lesion_slide
from wsi_engine.execution import isolation
from wsi_engine.pipeline import batch

# Results are compared exactly, which holds on the CPU. Only `make gpu-check` may take a GPU.
if not os.environ.get("WSI_ENGINE_NEED_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real images and slides, which is not part of the repository."""
    folder = os.environ.get("WSI_ENGINE_TEST_DATA")
    if not folder:
        pytest.skip("needs real files: set WSI_ENGINE_TEST_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def colour_model(tmp_path_factory):
    """A model folder that classifies synthetic slides by their colours."""
    return write_colour_model(tmp_path_factory.mktemp("model") / "colours")


@pytest.fixture
def slide(tmp_path):
    """A synthetic slide that `colour_model` calls invasive."""
    return lesion_slide(tmp_path / "slide.svs")


@pytest.fixture(autouse=True)
def _in_this_process(request, monkeypatch):
    """Runs from Python start no child process, so that tests can patch their parts, unless they ask for `isolated`."""
    if "isolated" not in request.fixturenames:
        monkeypatch.setattr(batch, "_for_a_child", lambda _: None)


@pytest.fixture
def isolated():
    """Runs read their slides in a child process, as users' do. It is a new one, and ends with the test."""
    isolation._stop_spare()
    yield
    isolation._stop_spare()
