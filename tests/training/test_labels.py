import pytest

from wsi_engine.errors import UsageError
from wsi_training.data.labels import Example, Vocabulary, read_labels

CLASSES = ("normal", "benign", "in_situ", "invasive")


def read(folder, files, table=None):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    if table:
        (folder / "labels.csv").write_text(table)
    return read_labels(folder / "labels.csv" if table else folder, CLASSES, CLASSES[2:])


def test_a_table_gives_whole_partial_and_annotated_examples(tmp_path):
    table = "Path;Label;Group;mpp;annotations\na.png;In Situ;P 1;0,5\nb.png;non-carcinoma;p  1\nc.svs;;;;c.geojson\n"
    assert read(tmp_path, ["a.png", "b.png", "c.svs", "c.geojson"], table) == [
        Example(tmp_path / "a.png", "in_situ", frozenset({"in_situ"}), "p 1", 0.5),
        Example(tmp_path / "b.png", "non_carcinoma", frozenset({"normal", "benign"}), "p 1"),
        Example(tmp_path / "c.svs", None, frozenset(), str(tmp_path / "c.svs"), None, tmp_path / "c.geojson"),
    ]


def test_class_folders(tmp_path):
    examples = read(tmp_path, ["InSitu/x/a.png", "Normal/b.JPG", "Normal/._b.JPG", "Normal/Thumbs.db", "README.md"])
    assert [(example.path.name, example.label) for example in examples] == [("a.png", "in_situ"), ("b.JPG", "normal")]
    assert not any(example.has_group for example in examples)


def test_images_outside_class_folders_are_not_passed_over(tmp_path):
    with pytest.raises(UsageError, match=r"'loose\.png', 'tumour'"):
        read(tmp_path, ["normal/a.png", "tumour/b.png", "loose.png"])


def test_every_problem_is_reported_at_once(tmp_path):
    table = "path,label\ngone.png,normal\na.png,tumour\nb.png,tumour\n./a.png,benign\nc.png,\nlost.png,normal\n"
    with pytest.raises(UsageError) as caught:
        read(tmp_path, ["a.png", "b.png", "c.png"], table)
    for part in ("'gone.png' (line 2)", "'lost.png' (line 7)", "'tumour' (line 3 and 1 more)", "3 and 5", "line 6"):
        assert part in str(caught.value)


def test_no_problem_quotes_a_signed_link(tmp_path):
    link = "http://127.0.0.1/a.png?sig=SECRET"
    with pytest.raises(UsageError, match=r"Not found.*Unknown label") as caught:
        read(tmp_path, [], f"path,label\n{link},{link}\n{link},normal\n")
    assert "Listed twice" in str(caught.value) and "SECRET" not in str(caught.value)


def test_a_table_without_labels(tmp_path):
    with pytest.raises(UsageError, match="Add a column named label"):
        read(tmp_path, ["a.png"], "path,diagnosis\na.png,normal\n")


def test_tolerance_never_merges_two_classes():
    vocabulary = Vocabulary(["HER2", "HER2-", "HER2+", "a b", "A-B"])
    assert [vocabulary.find(text) for text in ("her2", "her2-", "her 2+", "a b", "ab", "carcinoma")] == [
        *("HER2", "HER2-", "HER2+", "a b"),
        *(None, None),
    ]


def test_the_public_sets(data):
    assert len(read_labels(data / "bach", CLASSES)) == len(read_labels(data / "bach/labels.csv", CLASSES)) == 268
    examples = read_labels(data / "breakhis/labels.csv", CLASSES, CLASSES[2:])
    assert len({example.group for example in examples}) == 23
