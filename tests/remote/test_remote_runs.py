"""Whole runs on slides that a server holds."""

import itertools
import logging
import os
import sys
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from distributed import Client, LocalCluster

import wsi_engine
from tests.slide.writers import shrunk, write_dicom, write_zarr
from tests.support.colour_model import write_colour_model
from tests.support.object_store import KEY_ID, SECRET, SIGNATURE
from tests.support.processes import wsi_engine as command
from tests.support.results import outcome, run
from tests.support.synthetic import lesion_slide, picture, write_svs, write_tiff
from wsi_engine.common.remote import calls, file
from wsi_engine.errors import MissingExtraError, SlideError, TransientError
from wsi_engine.slide.opening import count_scenes, open_slide
from wsi_engine.slide.sources import find_one, find_sources

PIXELS = picture(768, 512, ("normal", (64, 64, 704, 448)), ("invasive", (256, 128, 512, 384)))


def result(summary):
    fields, *files = outcome(summary)
    assert fields["status"] == "ok", summary.error
    return {name: value for name, value in fields.items() if name != "file"}, files


def dicom(folder):
    folder.mkdir()
    write_dicom(folder / "fine.dcm", [PIXELS], mpp=1)
    write_dicom(folder / "coarse.dcm", [shrunk(PIXELS, 2)], mpp=2)
    return folder


WRITERS = {
    "a.svs": lambda path: write_svs(path, PIXELS),
    "a.tif": lambda path: write_tiff(path, PIXELS, downsamples=(1, 2)),
    "a.zarr": lambda path: write_zarr(path, [PIXELS], mpp=1),
    "dicom": dicom,
}


def test_prefixes_give_the_local_results_through_delay_and_faults(server, tmp_path, colour_model):
    (folder := server.folder / "scans 1" / "é+%20").mkdir(parents=True)
    for name, write in WRITERS.items():
        write(folder / name)
    write_zarr(folder / "shards.zarr", [PIXELS], version=3, mpp=1, shards=(1, 3, 1, 512, 512))
    cv2.imwrite(str(folder.parent / "a.png"), PIXELS[..., ::-1])
    (folder / "empty").mkdir()
    (folder / "notes.txt").write_text("no slide")

    def results(place, output):
        *found, notes, shards = wsi_engine.run_many(place, model=colour_model, default_mpp=1, output=tmp_path / output)
        assert notes.status == "skipped"
        return [result(each.summary) for each in (*found, shards)]

    expected, faults, tried = results(folder.parent, "local"), itertools.cycle(["cut", 503, "drop", 429]), set()
    # The first try of every kind of request fails.
    server.delay_s, server.fault = 0.002, lambda *asked: None if asked in tried else tried.add(asked) or next(faults)
    server.page = 5
    assert results("s3://bucket/scans 1/", "s3") == expected
    tried.clear()
    assert results(f"{server.url}/web/scans%201", "web") == expected


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds(server, tmp_path, colour_model, scheme):
    (server.folder / "scans").mkdir()
    for name in ("x.txt", "y.txt"):
        (server.folder / "scans" / name).write_text("fills a page of the listing")
    expected = result(run(dicom(server.folder / "scans/z"), colour_model, tmp_path / "local"))
    found = wsi_engine.run(f"{scheme}://bucket/scans", model=colour_model, output=tmp_path / "out")
    assert result(found.summary) == expected
    assert str(found.slide) == f"{scheme}://bucket/scans/z/fine.dcm"


def test_only_tissue_at_the_needed_level_is_fetched_in_joined_requests(server, tmp_path):
    tissue = [("normal", (2048, 1024, 4096, 3072)), ("benign", (2560, 1536, 3584, 2560))]
    rng, pixels = np.random.default_rng(0), picture(6144, 4096, *tissue)
    pixels -= np.tile(rng.integers(0, 12, (512, 512, 1), np.uint8), (8, 12, 1))  # a camera's noise makes glass large
    slide = write_svs(server.folder / "a.svs", pixels, mpp=0.5, downsamples=(1, 4, 16), tile=128)
    model = write_colour_model(tmp_path / "model", mpp=2.0, tile_width_px=32, tile_height_px=32)
    assert run("s3://bucket/a.svs", model, tmp_path / "out").label == "benign"
    assert server.sent_bytes() < slide.stat().st_size / 5
    assert len(server.requests) < 90  # of 1,638 tiles


def test_a_rerun_goes_by_the_etag_and_keeps_its_result_while_the_server_is_away(server, tmp_path, colour_model):
    slide, output = lesion_slide(server.folder / "a+.svs"), tmp_path / "out"
    first = run(f"{server.url}/signed/a%2B.svs?X-Amz-Signature={SIGNATURE}-1", colour_model, output)
    link = f"{server.url}/signed/a%2B.svs?X-Amz-Date=2&X-Amz-Signature={SIGNATURE}-2"
    server.fault = lambda *_: "drop"
    assert "no whole answer" in run(link, colour_model, output).error
    assert wsi_engine.load(first.output).label == "invasive"
    server.fault = lambda *_: None
    server.requests.clear()
    file._PAGES.clear()
    assert run(link, colour_model, output) == first
    assert server.sent_bytes() < 10
    lesion_slide(slide, "benign")
    assert run(link, colour_model, output).label == "benign"


@pytest.mark.parametrize("name", ["a.svs", "a.zarr", "dicom"])
def test_no_lasting_fault_passes_for_damage_or_glass(server, monkeypatch, name):
    """Each request in turn fails for good. A refusal takes the same way as retries that have run out, but sooner."""
    monkeypatch.setattr(file, "_PAGE_BYTES", 2048)
    WRITERS[name](server.folder / name)

    def read():
        file._PAGES.clear()
        with closing(open_slide(find_one(f"s3://bucket/{name}").path)) as reader:
            level = reader.info.levels[0]
            tiles = [reader.read_tile(level, column, row) for column in range(3) for row in range(2)]
            return reader.info.levels, reader.info.damage, [tile.tobytes() for tile in tiles]

    asked, failures = set(), 0
    server.page, server.fault = 99, lambda *request: asked.add(request)
    expected = read()
    for broken in sorted(each for each in asked if each[2]):
        server.fault = lambda *request, broken=broken: 403 if request == broken else None
        try:
            assert read() == expected
        except TransientError:
            failures += 1
    assert failures > 3


def test_an_object_that_is_replaced_while_it_is_read_is_not_mixed(server):
    slide = write_tiff(server.folder / "a.tif", PIXELS)
    for url in ("s3://bucket/a.tif", f"{server.url}/web/a.tif"):
        with closing(open_slide(find_one(url).path)) as reader, pytest.raises(TransientError, match="replaced"):
            os.utime(slide, ns=(len(url), len(url)))
            file._PAGES.clear()
            reader.read_tile(reader.info.levels[0], 1, 1)


def test_in_a_list_each_url_fails_alone_and_no_secret_is_shown(server, tmp_path, colour_model, caplog):
    for name in ("a.svs", "broken.svs", "denied.svs"):
        write_svs(server.folder / name, PIXELS)
    server.fault = lambda key, start, stop: {"broken.svs": 500 if stop > 1 else None, "denied.svs": 403}.get(key)
    signed = f"{server.url.replace('//', f'//{KEY_ID}:{SECRET}@')}/signed/%s?sig={SIGNATURE}"
    links = [signed % name for name in ("a.svs", "broken.svs", "denied.svs", "absent.svs")]
    rows = [*links, f"{links[0]}&versionId=2", "a.svs", "denied.svs", "absent"]
    (server.folder / "list.csv").write_text("\n".join(["path,group", *(f"{row},{links[0]}" for row in rows)]))
    with caplog.at_level(logging.DEBUG):
        results = wsi_engine.run_many("s3://bucket/list.csv", model=colour_model, output=tmp_path / "out")
        with pytest.raises(SlideError) as raised:
            wsi_engine.run(links[2], model=colour_model, output=tmp_path / "out")
    causes = [None, "HTTP 500", "HTTP 403", "no such file", None, None, "HTTP 403", "no such file"]
    for each, cause in zip(results, causes, strict=True):
        assert cause in each.summary.error if cause else each.label == "invasive"
    assert results[0].summary.slide == f"{server.url}/signed/a.svs" and "/signed/a.svs" in caplog.text
    shown = [caplog.text, repr(raised.value), repr(find_sources(links))]
    shown += [f"{path} {path.read_bytes()}" for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [secret for secret in (KEY_ID, SECRET, SIGNATURE) for text in shown if secret in text]


def test_the_command_on_a_cluster(server, tmp_path, colour_model):
    expected = result(run(write_svs(server.folder / "a.svs", PIXELS), colour_model, tmp_path / "local"))
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options, silence_logs=50) as workers, Client(workers, set_as_default=False):
        flags = ("--model", colour_model, "-o", tmp_path / "out", "--scheduler", workers.scheduler_address)
        done = command("run", f"{server.url}/signed/a.svs?sig={SIGNATURE}", *flags)
        assert done.returncode == 0 and workers.scheduler.n_tasks
    assert SIGNATURE not in done.stdout + done.stderr
    assert result(wsi_engine.load(tmp_path / "out/a").summary) == expected


def test_a_server_without_ranges_or_etags(server, tmp_path, colour_model, monkeypatch):
    monkeypatch.setattr(calls, "MAX_REQUEST_BYTES", 1000)
    server.has_ranges = server.has_etags = False
    expected = result(run(write_svs(server.folder / "a.svs", PIXELS), colour_model, tmp_path / "local"))
    assert result(run(f"{server.url}/web/a.svs", colour_model, tmp_path / "out")) == expected
    assert len(list(tmp_path.glob("cache/slides/*/files/a.svs"))) == 1


def test_a_profile_gives_the_credentials(server, tmp_path):
    (server.folder / "a.svs").write_text("1")
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    os.environ |= {"AWS_CONFIG_FILE": str(config := tmp_path / "config"), "AWS_PROFILE": "lab"}
    config.write_text(f"[profile lab]\nregion=eu-west-1\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}")
    assert find_one("s3://bucket/a.svs").path.stat().st_size == 1


def test_a_missing_extra_gives_its_command(server, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "wsi_engine.common.remote.stores", raising=False)
    with pytest.raises(MissingExtraError, match=r"pip install '\.\[remote\]'"):
        wsi_engine.run("s3://bucket/a.svs", output=tmp_path / "out")


def test_real_files_are_described_and_decoded_as_on_a_disk(server, data):
    def described(path):
        try:
            with closing(open_slide(path, count_scenes(path) - 1)) as reader:
                info, (level, *_) = reader.info, reader.info.levels
                tile = reader.read_tile(level, 1, 1)
                return info.format, info.levels, info.bounds, info.stated_mpp, info.damage, np.asarray(tile).tolist()
        except SlideError as error:
            return str(error).removeprefix(str(path))

    server.folder, server.page = data, 99
    names = ["odd/philips-sparse.tiff", "odd/leica-versa.scn", "odd/zeiss-library.czi", "slides/mirax-incomplete"]
    for name in [*names, "slides/CMU-1-Small-Region.svs", "slides/test3-DAPI-2-(387).ndpi"]:
        assert described(find_one(f"s3://bucket/{name}").path) == described(find_one(data / name).path), name
    copies = {path.suffix for path in Path(os.environ["WSI_ENGINE_CACHE"]).glob("slides/*/files/*.*")}
    assert copies == {".mrxs", ".ndpi", ".scn"}
