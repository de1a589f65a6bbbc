"""Fetching a model's files from the Hugging Face hub. Nothing else in a run uses the network."""

import logging
import os
import re
from pathlib import Path

from wsi_engine.errors import ModelError, explain, needs_extra

_log = logging.getLogger(__name__)
_SCHEME = "hf://"
_NAME = re.compile(r"(?P<name>(?P<owner>\w[\w-]*)/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?", re.ASCII)
_FILE_ENDINGS = (".onnx", ".json", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")


class Repository:
    """A repository on the hub. All the files come from one commit: that of the first one fetched."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._has_answered = False
        """Mirrors of the hub say 404 alike for a missing file and a missing repository."""

    @property
    def pinned_name(self) -> str:
        return f"{_SCHEME}{self.name}@{self._revision}"

    def fetch(self, file: str) -> Path | None:
        """The file in the hub's cache on this machine; None if the repository has none of this name.

        What is cached is used without asking the hub, so that a model does not change between runs. A branch that is
        named (`owner/name@main`) is looked up again.
        """
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        with needs_extra("models", f"{self.name} is not on this machine, and fetching it from the hub"):
            import huggingface_hub
            from huggingface_hub import errors

        try:
            found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._revision)
            if not isinstance(found, str) or self._revision not in (None, Path(found).parent.name):
                if self._revision is None:
                    _log.warning("%s is not on this machine: fetching it from the Hugging Face hub", self.name)
                found = huggingface_hub.hf_hub_download(self.name, file, revision=self._revision)
        except Exception as error:  # the client lets its HTTP library's errors through, and has changed that library
            local = isinstance(error, errors.LocalEntryNotFoundError)
            cause = error.__cause__ if local and isinstance(error.__cause__, Exception) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if not local and (isinstance(error, errors.EntryNotFoundError) or (status == 404 and self._has_answered)):
                return None
            if isinstance(cause, errors.GatedRepoError):
                raise ModelError(
                    f"{self.name}: is gated. Ask for access at https://huggingface.co/{self.name}; once it is granted, "
                    "set HF_TOKEN to a token from https://huggingface.co/settings/tokens."
                ) from error
            raise ModelError(
                f"{self.name}: is no folder here, and the hub does not give its {file} "
                f"({f'HTTP status {status}' if status else explain(cause)[:200]}). "
                "Check the name and the network. For a private or gated model, ask for access at "
                f"https://huggingface.co/{self.name}, and set HF_TOKEN."
            ) from error
        self._revision, self._has_answered = Path(found).parent.name, True
        return Path(found)


def hub_repository(name: str | Path) -> Repository | None:
    """The repository that `owner/name[@revision]` means, unless it could be a path, even a mistyped one."""
    if not isinstance(name, str):
        return None
    match = _NAME.fullmatch(name.removeprefix(_SCHEME))
    if name.startswith(_SCHEME):
        if not match:
            raise ModelError(
                f"{name}: is no name on the hub. Write {_SCHEME}OWNER/NAME or {_SCHEME}OWNER/NAME@REVISION."
            )
    elif not match or Path(match["owner"]).exists() or name.endswith(_FILE_ENDINGS):
        return None
    return Repository(match["name"], match["revision"])
