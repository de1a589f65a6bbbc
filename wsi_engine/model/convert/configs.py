"""The `config.json` that WSInfer and timm each keep beside a model's weights."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from wsi_engine.errors import ModelError, explain
from wsi_engine.model.convert.facts import Facts

CONFIG_FILE = "config.json"
_MAX_BYTES = 5_000_000
NO_OPTION = re.compile(r"^(num_classes|in_chans|zero_init_last)$|drop")
"""Among timm's arguments: those that the weights tell, and those that matter only in training."""


class _WsInfer(BaseModel):
    spec_version: Literal["1.0"] = "1.0"
    architecture: str | None = None
    num_classes: int
    class_names: list[str]
    patch_size_pixels: int
    spacing_um_px: float
    transform: list[dict[str, Any]]

    def facts(self) -> dict[str, Any]:
        if self.num_classes != len(self.class_names):
            raise ValueError(f"num_classes is {self.num_classes}, but class_names has {len(self.class_names)}")
        facts: dict[str, Any] = {
            "architecture": self.architecture,
            "classes": [name.strip() for name in self.class_names],
            "tile": self.patch_size_pixels,
            "mpp": self.spacing_um_px,
            "scores": "logits",  # WSInfer applies a softmax or a sigmoid whatever the network ends in
            "mean": 0,
            "std": 1,
        }
        for step in self.transform:
            match step.get("name"), step.get("arguments") or {}:
                case "Resize", {"size": size, **others} if size and not others:
                    facts["resize"] = size[::-1] if isinstance(size, list) else size
                case "Normalize", {"mean": mean, "std": std, **others} if (
                    mean is not None and std and set(others) <= {"inplace"}
                ):
                    facts |= {"mean": mean, "std": std}
                case "ToTensor", arguments if not arguments:
                    pass
                case _:  # to ignore a step or an argument would change the pixels
                    raise ValueError(f"this transform is not supported: {step}")
        names = [step["name"] for step in self.transform]
        if names != [name for name in ("Resize", "ToTensor", "Normalize") if name in names or name == "ToTensor"]:
            raise ValueError("transform must be an optional Resize, ToTensor and an optional Normalize, in this order")
        return facts


class _Pretraining(BaseModel):
    input_size: tuple[Literal[3], int, int] | None = None
    mean: list[float]
    std: list[float]


class _Timm(BaseModel):
    architecture: str
    label_names: list[str] | dict[int, str] | None = None
    model_args: dict[str, Any] = {}
    pretrained_cfg: _Pretraining

    def facts(self) -> dict[str, Any]:
        names, size = self.label_names, self.pretrained_cfg.input_size
        if isinstance(names, dict):
            names = [names[index] for index in sorted(names)]
        options = {name: value for name, value in self.model_args.items() if not NO_OPTION.search(name)}
        return {
            "architecture": self.architecture,
            "architecture_options": options,
            "classes": names or None,
            "tile": size and (size[2], size[1]),
            "mean": self.pretrained_cfg.mean,
            "std": self.pretrained_cfg.std,
        }


def read_config(path: Path) -> Facts:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES // 10**6} MB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not content.keys() & {"pretrained_cfg", "patch_size_pixels", "transform"}:
            raise ValueError("it has neither WSInfer's patch_size_pixels nor timm's pretrained_cfg")
        config = (_Timm if "pretrained_cfg" in content else _WsInfer).model_validate(content)
        return Facts.model_validate(config.facts())
    except (OSError, RecursionError, ValueError) as error:
        raise ModelError(
            f"{path}: cannot be used ({explain(error)[:400]}). "
            "Correct it, or import the weights file alone and give its facts as flags."
        ) from error
