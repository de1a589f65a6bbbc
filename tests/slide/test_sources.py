import shutil

import pytest

from wsi_engine.errors import UsageError
from wsi_engine.slide.sources import find_sources


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_folders_are_searched_once_even_through_a_loop_of_links(tmp_path):
    touch(tmp_path, "a.SVS", "deep/er/b.tif", "notes.txt")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    found = find_sources([tmp_path, tmp_path / "a.SVS"])
    assert [(each.path.name, each.named) for each in found] == [("a.SVS", True), ("b.tif", False), ("notes.txt", False)]


def test_a_dicom_series_is_one_slide_by_whichever_file_it_is_named(data, tmp_path):
    folder = shutil.copytree(data / "slides/dicom-cmu1", tmp_path / "case")
    (source,) = find_sources([folder, *folder.iterdir()])
    assert (source.name, sorted(source.files())) == ("case", sorted(folder.iterdir()))
    folder.chmod(0o755)
    shutil.copy(data / "slides/camelyon-overview.dcm", folder / "NO_SUFFIX")
    assert len({each.name for each in find_sources([folder])}) == 2


def test_a_mirax_slide_is_one_slide_and_its_stamp_follows_its_data(tmp_path):
    touch(tmp_path, "s.mrxs", "s/Slidedat.ini", "s/Data0000.dat")
    (source,) = find_sources([tmp_path, tmp_path / "s"])
    before = source.stamp()
    (tmp_path / "s/Data0000.dat").write_text("more")
    assert source.path.name == "s.mrxs" and source.stamp() != before


def test_a_list_gives_paths_relative_to_itself_and_their_scales(tmp_path):
    touch(tmp_path, "scans/a.svs")
    (tmp_path / "list.csv").write_text("Cohort 7\n\nPath;MPP\nscans/a.svs;0,25\ngone.svs;\n")
    found = find_sources([tmp_path / "list.csv"])
    assert [(each.path, each.mpp) for each in found] == [
        (tmp_path / "scans/a.svs", 0.25),
        (tmp_path / "gone.svs", None),
    ]


def test_an_empty_folder_is_a_wrong_call(tmp_path):
    with pytest.raises(UsageError, match="holds no files"):
        find_sources([tmp_path])
