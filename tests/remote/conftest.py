import os
from unittest import mock

import pytest

from tests.support.object_store import ObjectStore
from wsi_engine.common.remote import client, file


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder`. No client can reach anything else, and no test sees the bytes that another fetched."""
    (folder := tmp_path / "served").mkdir()
    monkeypatch.setattr(client, "_WAITS_S", (0, 0, 0, 0))
    file._PAGES.clear()
    with ObjectStore(folder) as server, mock.patch.dict(os.environ, server.environment(), clear=True):
        os.environ["WSI_ENGINE_CACHE"] = str(tmp_path / "cache")
        yield server
