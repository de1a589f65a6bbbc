"""What has been handed over, kept in the output folder so that it outlives the watcher and the server."""

import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from wsi_engine.common.files import UNREADABLE, read_or_create, write_text
from wsi_engine.common.names import RESULTS_MARK
from wsi_engine.common.text import digest


class Handover(BaseModel):
    """About one version of one scan."""

    model_config = ConfigDict(frozen=True)

    key: str
    """The engine's: of the files' sizes and times, the model and the settings."""
    status: str
    version: int = 0
    """Counts up, so that going back to earlier settings does not bring back their run."""
    failures: int = 0
    """Runs that ended without a verdict on the slide."""
    not_before: float = 0
    """The time of the next try, in seconds since the epoch."""
    run_id: uuid.UUID | None = None
    """The run that is under way."""
    done: bool = False


class Ledger:
    def __init__(self, output: Path) -> None:
        self._folder = output / RESULTS_MARK / "watch"
        self._folder.mkdir(exist_ok=True)
        self._id = read_or_create(self._folder / "id", uuid.uuid4().hex)

    def read(self, slide_id: str) -> Handover | None:
        with suppress(*UNREADABLE):
            return Handover.model_validate_json((self._folder / f"{slide_id}.json").read_bytes())
        return None

    def write(self, slide_id: str, entry: Handover) -> None:
        write_text(self._folder / f"{slide_id}.json", entry.model_dump_json())

    def idempotency_key(self, entry: Handover) -> str:
        """The server makes one run for a key, so a second watcher, or one that died before noting it, gets that run.

        It is new for each try, and for an output folder that was deleted and made again.
        """
        facts = (self._id, entry.key, entry.status, entry.version, entry.failures)
        return digest(facts)
