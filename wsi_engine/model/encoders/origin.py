"""Where an encoder's config and weights are: on the hub, or in a folder. Needs no PyTorch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from wsi_engine.errors import ModelError
from wsi_engine.model.folder import CARD_FILE, bundled_names
from wsi_engine.model.hub import hub_repository
from wsi_engine.model.known_encoders import KNOWN, Known, find_known

CONFIG_FILE = "config.json"
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Origin:
    name: str
    """For the card and for feature files, which are shared: it holds no path of this machine."""
    config: Path
    find: Callable[[str], Path | None]
    """Gives a file by its name, if there is one."""
    known: Known | None
    pinned_name: str | None = None
    """With the commit, if it is on the hub."""

    def weights(self) -> Path:
        if path := next(filter(None, map(self.find, _WEIGHTS_FILES)), None):
            return path
        raise ModelError(f"{self.name}: holds no {' or '.join(_WEIGHTS_FILES)}. Save its weights as one such file.")

    def version(self) -> str:
        """Changes whenever the encoder does."""
        return self.pinned_name or digest(*sorted(self.config.parent.glob("*config.json")), self.weights())


def find_origin(given: str | Path) -> Origin | None:
    """None for a model folder of ours, here or on the hub."""
    text = str(given)
    name = text.removeprefix("hf-hub:").removeprefix("hf_hub:")
    folder, known = Path(name).expanduser(), find_known(name.removeprefix("hf://").partition("@")[0])
    if name in bundled_names() or (folder / CARD_FILE).exists():
        return None
    if (folder / CONFIG_FILE).is_file():
        folder = folder.resolve()
        known = known or find_known(folder.name)
        files = {path.name: path for path in folder.iterdir()}
        return Origin(known.name if known else folder.name, files[CONFIG_FILE], files.get, known)
    if known and "/" not in name:
        name = "hf://" + known.repository + "".join(name.partition("@")[1:])
    elif name != text:
        name = f"hf://{name}"
    if not (repository := hub_repository(name)):
        raise ModelError(
            f"{given}: no such encoder. Give hf://OWNER/NAME for a timm or transformers model on the hub, a folder "
            f"with its {CONFIG_FILE}, an ONNX file, or one of: {', '.join(each.name for each in KNOWN)}."
        )
    if not (config := repository.fetch(CONFIG_FILE)):
        return None
    return Origin(known.name if known else repository.name, config, repository.fetch, known, repository.pinned_name)


def digest(*files: Path) -> str:
    total = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            hashlib.file_digest(content, lambda: total)
    return total.hexdigest()
