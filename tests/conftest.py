import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real images and slides, which is not part of the repository."""
    folder = os.environ.get("WSI_ENGINE_TEST_DATA")
    if not folder:
        pytest.skip("needs real files: set WSI_ENGINE_TEST_DATA")
    return Path(folder).resolve()
