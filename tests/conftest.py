import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.colour_model import write_colour_model
from tests.support.synthetic import lesion_slide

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
