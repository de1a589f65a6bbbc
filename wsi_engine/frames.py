"""An output folder's tables in Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_engine.common import names
from wsi_engine.errors import UsageError, explain
from wsi_engine.options import PathLike
from wsi_engine.outputs.slides_csv import TEXT_MARK

if TYPE_CHECKING:
    import pandas as pd

_TEXT_COLUMNS = ("slide", "path", "group", "label")


@dataclass(frozen=True)
class Cohort:
    """The tables of an output folder as data frames. Each is read when it is asked for."""

    output: Path

    @property
    def slides(self) -> "pd.DataFrame":
        """A row for each slide or scene, with the columns of the list that named it."""
        return self._read(names.SLIDES_CSV, "Give the output folder of a run.")

    @property
    def patients(self) -> "pd.DataFrame":
        """A row for each `group` of the list."""
        return self._read(names.PATIENTS_CSV, "Run a list of slides that has the column `group`.")

    @property
    def regions(self) -> "pd.DataFrame":
        """A row for each region of each slide."""
        return self._read(names.REGIONS_CSV, "Run the same command again to write it; finished slides are kept.")

    def _read(self, name: str, remedy: str) -> "pd.DataFrame":
        import pandas as pd

        path = self.output / name
        try:
            table = pd.read_csv(path, low_memory=False)
            texts = [column for column in table.columns if column.casefold() in _TEXT_COLUMNS]
            # A patient named 007 or NA keeps that name.
            table[texts] = pd.read_csv(path, usecols=texts, dtype=str, keep_default_na=False, na_values=[""])
        except (OSError, ValueError) as error:
            raise UsageError(f"{path}: {explain(error)}. {remedy}") from error
        return table.rename(columns=lambda name: TEXT_MARK.sub("", name)).replace(TEXT_MARK, "", regex=True)


def load_cohort(output: PathLike) -> Cohort:
    """Open the tables of an output folder: `slides`, `patients` and `regions`."""
    folder = Path(output).expanduser().resolve()
    if not (folder / names.RESULTS_MARK).is_dir():
        raise UsageError(f"{output}: is no output folder. Give the one that a run wrote, such as results.")
    return Cohort(folder)
