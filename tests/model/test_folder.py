import shutil

import pytest

from wsi_engine.errors import ModelError, UsageError
from wsi_engine.model import CARD_FILE, GRAPH_FILE, bundled_names, load_model
from wsi_engine.model.folder import new_folder


@pytest.fixture
def folder(colour_model, tmp_path):
    return shutil.copytree(colour_model, tmp_path / "copy")


def test_a_model_is_found_again_by_its_reference(folder):
    assert bundled_names()
    for model in map(load_model, [*bundled_names(), folder]):
        assert load_model(model.reference) == model


@pytest.mark.parametrize("file", [CARD_FILE, GRAPH_FILE])
def test_the_hash_follows_the_content_and_not_the_place(colour_model, folder, file):
    assert load_model(folder).sha256 == load_model(colour_model).sha256
    (folder / file).write_bytes((folder / file).read_bytes() + b" ")
    assert load_model(folder).sha256 != load_model(colour_model).sha256


@pytest.mark.parametrize("file", [CARD_FILE, GRAPH_FILE])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(ModelError, match=f"copy/{file}: No such file"):
        load_model(folder)


def test_a_card_may_have_a_byte_order_mark_but_must_be_utf8(folder):
    text = (folder / CARD_FILE).read_text().replace('"benign"', '"bénin"')
    (folder / CARD_FILE).write_text(text, encoding="utf-8-sig")
    assert load_model(folder).card.classes[1] == "bénin"
    (folder / CARD_FILE).write_text(text, encoding="cp1252")
    with pytest.raises(ModelError, match="UTF-8"):
        load_model(folder)


def test_a_graph_in_place_of_its_folder_points_to_import(folder):
    with pytest.raises(ModelError, match=r"is a file.*models import"):
        load_model(folder / GRAPH_FILE)


@pytest.mark.parametrize("target", ["empty", "new", "new/and/deep"])
def test_a_new_folder_appears_whole(tmp_path, target):
    (tmp_path / "empty").mkdir()
    with new_folder(tmp_path / target) as trial:
        (trial / "file").touch()
        assert not (tmp_path / target / "file").exists()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / target / "file"]
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("target", ["copy", f"copy/{CARD_FILE}", f"copy/{CARD_FILE}/below"])
def test_nothing_that_exists_is_overwritten(folder, tmp_path, target):
    with pytest.raises(UsageError, match="Give -o"), new_folder(tmp_path / target):
        pytest.fail("began the work")


def test_nor_what_appears_meanwhile(tmp_path):
    with pytest.raises(UsageError, match="never overwritten"), new_folder(tmp_path) as trial:
        (trial / "file").write_text("ours")
        (tmp_path / "file").write_text("theirs")
    assert (tmp_path / "file").read_text() == "theirs"


def test_unfinished_work_is_named_since_its_folder_looks_empty(tmp_path):
    with new_folder(tmp_path) as trial:
        with pytest.raises(UsageError, match=f"{trial.name}: .* killed. Delete it"), new_folder(tmp_path):
            pytest.fail("began the work")
        assert trial.is_dir()
