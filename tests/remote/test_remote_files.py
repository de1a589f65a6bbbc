"""URLs, the bytes behind them, and the cache of whole copies."""

import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support.object_store import SECRET
from wsi_engine.common.remote import calls, file
from wsi_engine.common.remote.path import as_path
from wsi_engine.errors import TransientError, UsageError


@pytest.mark.parametrize(
    ("given", "shown", "name"),
    [
        ("s3://bucket/a b/50%#1?.svs", "s3://bucket/a b/50%#1?.svs", "50%#1?.svs"),
        (Path("gs://bucket/scans/"), "gs://bucket/scans", "scans"),
        ("AZ://bucket", "az://bucket", "bucket"),
        ("https://me:p@ss@127.0.0.1:8/a%20b.svs?sv=1&sig=x/y#z", "https://127.0.0.1:8/a%20b.svs", "a b.svs"),
    ],
)
def test_how_a_url_is_shown(given, shown, name):
    path = pickle.loads(pickle.dumps(as_path(given)))
    assert (str(path), os.fspath(path), path.name, as_path(shown)) == (shown, shown, name, path)


def test_links_differ_by_what_their_queries_name_and_not_by_what_they_grant():
    one, again, other = (
        as_path(f"https://127.0.0.1/get?{query}") for query in ("id=1&token=a", "token=b&id=1", "id=2")
    )
    assert one == again == as_path(str(one)) != other


@pytest.mark.parametrize(
    "url", ["s3://id:%s@bucket/a", "az://bucket/a?sig=%s", "ftp://me:%s@x/a", "https://me:%s/@x/a"]
)
def test_a_url_that_is_refused_is_not_quoted(url):
    with pytest.raises(UsageError) as raised:
        as_path(url % SECRET)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_any_reads_give_the_files_bytes_while_pages_are_dropped(server, monkeypatch, has_ranges):
    monkeypatch.setattr(file, "_PAGE_BYTES", 100)
    monkeypatch.setattr(file, "_KEPT_PAGES", 12)
    rng, server.has_ranges = np.random.default_rng(0), has_ranges
    (server.folder / "a").write_bytes(content := rng.bytes(5050))
    with as_path(f"{server.url}/web/a").open("rb") as opened:
        for offset, count in rng.integers(0, (5200, 1500), (40, 2)).tolist():
            opened.prefetch(rng.integers(-99, (5200, 300), (2, 2)).tolist())
            opened.seek(offset)
            assert opened.read(count) + opened.read(7) == content[offset : offset + count + 7]
    assert len(file._PAGES) == 12


def test_the_cache_is_bounded_and_keeps_what_is_in_use(server, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MAX_REQUEST_BYTES", 300)
    os.environ["WSI_ENGINE_CACHE_GB"] = "2.5e-6"
    for name, size in {"a": 1000, "b": 1000, "c": 1000, "large": 2501}.items():
        (server.folder / name).write_bytes(np.random.default_rng(0).bytes(size))
    faults = iter([None, "cut", "drop"])
    server.fault = lambda *_: next(faults, None)

    def copy(name):
        return as_path(f"s3://bucket/{name}").copied()

    def use(name):
        with copy(name) as folder:
            assert (folder / name).read_bytes() == (server.folder / name).read_bytes()

    def kept():
        return sorted(path.name for path in tmp_path.glob("cache/slides/*/files/*"))

    with copy("a"):
        use("b")
        with copy("c"):
            assert kept() == ["a", "c"]
            (waiting := threading.Thread(target=use, args="b")).start()
            waiting.join(0.3)
            assert waiting.is_alive() and kept() == ["a", "c"]
        waiting.join()
    server.requests.clear()
    use("a")
    assert kept() == ["a", "b"] and server.sent_bytes() == 0
    with pytest.raises(TransientError, match="Raise WSI_ENGINE_CACHE_GB"):
        use("large")
