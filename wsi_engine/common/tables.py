"""The one reader of users' CSV files, as spreadsheets save them and as people type them."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_engine.common.remote.address import parse_url, without_secrets
from wsi_engine.common.remote.path import RemotePath
from wsi_engine.errors import UsageError, explain
from wsi_engine.options import MPP_RANGE

MAX_BYTES = 32 * 2**20
MAX_ROWS = 200_000
MAX_HEADER_LINE = 50

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""For a table of one column, where a comma belongs to the name that it is in."""
_NO_NUMBER = {"", "-", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "#n/a", "nan", "none", "null"}
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum|count)\b[\s:=(\d)]*")
_SCALE = re.compile(r"(\+?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(?:mpp|[uμ]m(?:\s*/\s*(?:px|pixel))?)?")
Cells = Sequence[tuple[str, str]]
"""Each column's name as the header spells it, with a row's text in it."""


@dataclass(frozen=True)
class Row:
    """One row's text under each column that was asked for; empty where the table has no such column."""

    file: Path
    line: int
    cells: dict[str, str]
    all_cells: Cells = ()

    def as_written(self) -> Cells:
        """All the cells, for output. A link is left without what may be its password or signature."""
        path = self.cells["path"]
        shown = path if without_secrets(path) == path else str(self.path())  # as its result names it
        return [
            (without_secrets(name), shown if text == path else without_secrets(text)) for name, text in self.all_cells
        ]

    def error(self, message: str) -> UsageError:
        return _error(self.file, self.line, message)

    def path(self, column: str = "path") -> Path:
        """The file that a cell names, which need not exist. A relative path starts at the table's folder."""
        text = self.cells[column]
        if not text:
            raise self.error(f"the {column} is empty. Fill it in, or remove the row.")
        if address := parse_url(text.strip('"')):
            return RemotePath(address)
        if without_secrets(text) != text:
            raise self.error(f"the {column} holds a signed link, but is no URL. Give only the link, from https:// on.")
        if re.search(r"[\x00-\x1f]", text):
            raise self.error(f"the {column} {_quote(text)} has a line break or control character. Remove it.")
        folder = self.file.absolute().parent
        portable = re.sub(r'^"(.+)"$', r"\1", text).replace("\\", "/")
        if isinstance(folder, RemotePath):
            return RemotePath(folder.address.joined(portable))
        if portable.startswith("~/"):
            return Path(portable).expanduser()
        # macOS and Windows spell accents with different code points, and a POSIX name may hold a backslash.
        spellings = (text, portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
        return folder / next((name for name in spellings if os.path.lexists(folder / name)), portable)

    def mpp(self) -> float | None:
        """The scale in um/px, if the row gives one. No scale reaches 1000, so a comma can only be a decimal mark."""
        text = self.cells["mpp"]
        if text.casefold() in _NO_NUMBER:
            return None
        match = _SCALE.fullmatch(unicodedata.normalize("NFKC", text).casefold())
        low, high = MPP_RANGE
        if match and low <= (mpp := float(match[1].replace(",", "."))) <= high:
            return mpp
        raise self.error(
            f"the mpp {_quote(text)} is not a scale from {low:g} to {high:g} um/px. "
            "Give one such as 0.5, or leave it empty."
        )


def read_slide_list(path: Path) -> list[tuple[Path, float | None, Row]]:
    """The slides that a CSV lists, each with its scale in um/px where given, and its row. They need not exist."""
    return [(row.path(), row.mpp(), row) for row in read_table(path, required=["path"], optional=["mpp"])]


def cell_of(cells: Cells, column: str) -> str:
    """The text in a column, however the header spells its name. Empty if there is none."""
    return next((text for name, text in cells if _names([name]) == [column]), "")


def group_key(text: str) -> str:
    """What two spellings of one patient have in common."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The rows under the first line that names every required column. Other columns and empty rows are ignored."""
    lines = _read_lines(path)
    header_line, separator, titles = _find_header(path, lines, required)
    header = _names(titles)
    columns = _locate_columns(path, header_line, header, [*required, *optional])
    rows: list[Row] = []
    for line, cells in _records(path, lines[header_line:], header_line + 1, separator):
        if not "".join(cells).strip(_SEPARATORS + "`") or _names(cells) == header:
            continue
        if _is_total(path, cells):
            continue
        if any(cells[len(header) :]) or _has_split_number(cells, header, separator):
            raise _error(
                path,
                line,
                f"the row has {len(cells)} cells but the header has {len(header)}. "
                f"Put quotes around any name or number that contains {separator!r}.",
            )
        if len(rows) == MAX_ROWS:
            raise UsageError(f"{path}: the table has more than {MAX_ROWS:,} rows. Split it.")
        found = {name: cells[index] for name, index in columns.items() if index < len(cells)}
        named = [(title, text) for title, text in itertools.zip_longest(titles, cells, fillvalue="") if title]
        rows.append(Row(path, line, dict.fromkeys([*required, *optional], "") | found, named))
    if not rows:
        raise _error(path, header_line, "nothing follows the header. Add a row for each file.")
    return rows


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path}: the table is larger than {MAX_BYTES >> 20} MiB. Split it.")
        return io.StringIO(content.decode("utf-8-sig"), newline=None).readlines()
    except OSError as error:
        raise UsageError(f"{path}: {explain(error)}. Give the path of a readable CSV file.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _error(path, line, 'this is not UTF-8 text. Save the table as "CSV UTF-8".') from error


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the separator that it uses, and its cells."""
    declared = re.fullmatch(r'"?sep=([^\w"\n])"?[,;\s]*', lines[0], re.IGNORECASE) if lines else None
    separators = declared[1] if declared else _NO_SEPARATOR + _SEPARATORS
    for line, text in enumerate(lines[:MAX_HEADER_LINE], start=1):
        for separator in separators:
            # The slice keeps a line of some other kind of file under the parser's limit on a cell.
            cells = next(csv.reader([text[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            if set(required) <= set(_names(cells)):
                return line, separator, [_trim(cell) for cell in cells]
    raise UsageError(
        f"{path}: none of the first {MAX_HEADER_LINE} lines is a header that names {' and '.join(required)}. "
        f'Start the table with a line such as {",".join(required)}, and save it as "CSV UTF-8".'
    )


def _names(cells: Sequence[str]) -> list[str]:
    """Cells as column names: without case, or a unit in brackets."""
    return [re.sub(r"[(\[][^()\[\]]*[)\]]$", "", _trim(cell)).strip().casefold() for cell in cells]


def _locate_columns(path: Path, line: int, header: list[str], wanted: list[str]) -> dict[str, int]:
    for name in wanted:
        if header.count(name) > 1:
            raise _error(path, line, f"two columns are named {name}. Remove or rename one.")
        # Ignoring `mpp_x` or `group id` would silently give a wrong scale or a leaking split.
        similar = [other for other in header if name in re.split(r"[\W_]+", other)]
        if similar and name not in header:
            raise _error(
                path,
                line,
                f"the column {_quote(similar[0])} may be meant as {name}. Name it {name}, or something unlike it.",
            )
    return {name: header.index(name) for name in wanted if name in header}


def _records(path: Path, lines: list[str], first_line: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line number and its cells. Strict, or one open quote would swallow the rows below it."""
    spaces_after_quote = re.compile(rf'" +(?={re.escape(separator)}|$)')
    tidied = (spaces_after_quote.sub('"', text) for text in lines)
    reader = csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            yield line, [_trim(cell) for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _error(path, line, f"the row cannot be parsed ({error}). Check that its quotes are in pairs.") from error


def _is_total(path: Path, cells: list[str]) -> bool:
    """Whether this is a spreadsheet's row of sums: such a word, with nothing but numbers beside it."""
    words = [cell for cell in cells if re.search(r"[^\W\d]", cell)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0])) and not os.path.lexists(path.parent / words[0])


def _has_split_number(cells: list[str], header: list[str], separator: str) -> bool:
    """Whether an unquoted 1,5 has spilled from the mpp column into the next."""
    pairs = itertools.pairwise(cells)
    spilled = any(name == "mpp" and all(map(str.isdigit, pair)) for name, pair in zip(header, pairs, strict=False))
    return separator == "," and len(cells) != len(header) and spilled


def _trim(cell: str) -> str:
    return cell.strip().strip("\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}").strip()


def _quote(text: str) -> str:
    text = without_secrets(text)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def _error(path: Path, line: int, message: str) -> UsageError:
    return UsageError(f"{path}, line {line}: {message}")
