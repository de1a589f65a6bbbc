import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_engine.common import tables
from wsi_engine.common.tables import read_slide_list
from wsi_engine.errors import UsageError


def listed(folder, content):
    file = folder / "list.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(path.relative_to(folder).as_posix(), mpp) for path, mpp, _ in read_slide_list(file)]


@pytest.mark.parametrize(
    "content",
    [
        "path,mpp\nscans/a 1.svs,0.25\nb.svs,\n",
        "\ufeffPath;MPP\r\nscans\\a 1.svs;0,25\r\nb.svs;\r\n",
        "path\tmpp\rscans/a 1.svs\t2.5E-1\rb.svs",
        "sep=;\npath;mpp\nscans/a 1.svs;0,25\nb.svs;n/a\n",
        'Slides, March;;\n\n"path" , mpp (um/px),note\n,,\n "scans/a 1.svs" , "0,25",x\n\nb.svs,NA,"two\nlines"\n',
        ",mpp,path\n0,0.25 µm/px,scans/a 1.svs,,\n,mpp,path\n1,,b.svs\u00a0\n",
        'path,mpp\n"""scans\\a 1.svs""",.25\n./b.svs\n',
    ],
    ids=["plain", "german excel", "tabs", "sep line", "typed", "joined exports", "copy as path"],
)
def test_every_way_of_saving_reads_alike(tmp_path, content):
    assert listed(tmp_path, content) == [("scans/a 1.svs", 0.25), ("b.svs", None)]


def test_in_one_column_a_separator_is_part_of_the_name(tmp_path):
    assert listed(tmp_path, 'path\na, b.svs\n"c;d.svs"\n') == [("a, b.svs", None), ("c;d.svs", None)]


def test_paths_start_at_the_table_whatever_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/l.csv").write_text("path\na.svs\n/scans/b.svs\n~/c.svs\n~d.svs\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/x")
    paths = [str(path) for path, *_ in read_slide_list((tmp_path / "lists/l.csv").relative_to(tmp_path))]
    assert paths == [f"{tmp_path}/lists/a.svs", "/scans/b.svs", "/home/x/c.svs", f"{tmp_path}/lists/~d.svs"]


def test_the_spelling_that_exists_wins(tmp_path):
    names = [unicodedata.normalize("NFD", "é.svs"), "a\\b.svs"]
    for name in names:
        (tmp_path / name).touch()
    assert all((tmp_path / name).exists() for name, _ in listed(tmp_path, "path\né.svs\na\\b.svs\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "header that names path"),
        ("a.svs\nb.svs\n", "header that names path"),
        ("path,mpp\n", "line 1: nothing follows"),
        ("path,mpp\na.svs,0,25\n", "line 2: the row has 3 cells but the header has 2"),
        ("path,mpp,note\na.svs,1,5,\n", "line 2: the row has 4 cells"),
        ("title\npath,mpp\n\na.svs,40x\n", "line 4: the mpp '40x' is not a scale"),
        ("path,mpp\na.svs,250\n", "line 2: the mpp '250'"),
        ("path,mpp\n,0.5\n", "line 2: the path is empty"),
        ("path,mpp,MPP\na.svs,1,2\n", "line 1: two columns are named mpp"),
        ("path,mpp_x\na.svs,1\n", "'mpp_x' may be meant as mpp"),
        ('path,note\na.svs,"open\nb.svs,\n', "line 2: the row cannot be parsed"),
        ("path\na\0.svs\n", "line 2: the path 'a\\x00.svs' has a line break or control character"),
        ("path\n<https://host/a.svs?sig=1>\n", "line 2: the path holds a signed link, but is no URL"),
        ("path,mpp\na.svs,https://host/a.svs?sig=1\n", "line 2: the mpp 'https://host/a.svs' is not"),
        ("path\né.svs\n".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"list.csv.*{re.escape(message)}"):
        listed(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:SECRET@host/a b.pdf?X-Amz-Signature=SECRET&id=2", "https://host/a b.pdf"),
        ("see ftp://me:SECRET@host/a and <https://host/b?token=SECRET>", "see ftp://host/a and <https://host/b"),
        ("host/a.svs?sv=2024&sig=SECRETSECRETSECRET", "host/a.svs?"),
        *((text, text) for text in ("invasive? ask me@lab.org", "sig=0.05", "is https://host/a right? yes")),
    ],
)
def test_no_column_keeps_a_links_secrets(tmp_path, text, shown):
    (tmp_path / "list.csv").write_text(f"path,note\na.svs,{text}\n")
    ((*_, row),) = read_slide_list(tmp_path / "list.csv")
    assert row.as_written() == [("path", "a.svs"), ("note", shown)]


def test_a_missing_table_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.csv: No such file"):
        read_slide_list(tmp_path / "gone.csv")


def test_limits(tmp_path):
    with pytest.raises(UsageError, match="larger than 32 MiB"):
        listed(tmp_path, bytes(tables.MAX_BYTES + 1))
    with pytest.raises(UsageError, match="more than 200,000 rows"):
        listed(tmp_path, "path\n" + "a\n" * (tables.MAX_ROWS + 1))
    with pytest.raises(UsageError, match="header"):
        listed(tmp_path, "x" * 1_000_000)


@given(st.lists(st.sampled_from(["path", "mpp", "sep=", "0.5", "a", *'\n\n\r,,;\t"\\ ~\0'])).map("".join))
def test_any_text_is_read_or_refused_in_one_line(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    for content in (text, "path,mpp\n" + text):
        file.write_text(content)
        try:
            assert read_slide_list(file)
        except UsageError as error:
            assert "\n" not in str(error)
