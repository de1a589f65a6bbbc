"""Pathology encoders by their short names, with what their makers ask for beyond the config in their repository."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

Pooling = Literal["own", "class+mean"]
"""The network's own output (a transformer's class token), or the class token joined to the mean of the patch tokens."""
Scaling = tuple[tuple[float, float, float], tuple[float, float, float]]
"""The mean and the standard deviation of each channel, on a scale of 0 to 1."""

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
# From Lunit's own release. The config of the copy on the hub states ImageNet's instead.
_LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
_NON_COMMERCIAL = "CC BY-NC-ND 4.0: non-commercial research only"
_OWKIN = "Owkin's non-commercial licence"
_KAIKO = "1aurent/vit_{}_224.kaiko_ai_towards_large_pathology_fms"
_LAYER_SCALE = {"init_values": 1e-5}
_UNI2 = {"patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
INPUT_PX = 224
"""What each of these takes."""


@dataclass(frozen=True)
class Known:
    name: str
    repository: str
    features: int
    licence: str
    scaling: Scaling = _IMAGENET
    pooling: Pooling = "own"
    options: dict[str, Any] = field(default_factory=dict)
    """For `timm.create_model`."""
    swiglu: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    aliases: tuple[str, ...] = ()
    """What TRIDENT and STAMP call it, if that differs by more than punctuation."""


KNOWN = (
    Known("phikon", "owkin/phikon", 768, _OWKIN),
    Known("phikon-v2", "owkin/phikon-v2", 1024, _OWKIN),
    Known("midnight", "kaiko-ai/midnight", 3072, "MIT", _HALVES, "class+mean"),
    Known("uni", "MahmoodLab/UNI", 1024, _NON_COMMERCIAL, options=_LAYER_SCALE, aliases=("uni_v1",)),
    Known(
        "uni2-h",
        "MahmoodLab/UNI2-h",
        1536,
        _NON_COMMERCIAL,
        options=_LAYER_SCALE | _UNI2 | {"no_embed_class": True, "reg_tokens": 8},
        swiglu=True,
        aliases=("uni_v2", "uni2"),
    ),
    Known(
        "virchow",
        "paige-ai/Virchow",
        2560,
        "Apache 2.0",
        pooling="class+mean",
        options=_LAYER_SCALE | {"mlp_ratio": 5.3375},
        swiglu=True,
        interpolation="bicubic",
    ),
    Known(
        "virchow2",
        "paige-ai/Virchow2",
        2560,
        _NON_COMMERCIAL,
        pooling="class+mean",
        options=_LAYER_SCALE | {"mlp_ratio": 5.3375, "reg_tokens": 4},
        swiglu=True,
        interpolation="bicubic",
    ),
    Known("h-optimus-0", "bioptimus/H-optimus-0", 1536, "Apache 2.0", _BIOPTIMUS, options=_LAYER_SCALE),
    Known("h-optimus-1", "bioptimus/H-optimus-1", 1536, _NON_COMMERCIAL, _BIOPTIMUS, options=_LAYER_SCALE),
    Known("h0-mini", "bioptimus/H0-mini", 768, _NON_COMMERCIAL, _BIOPTIMUS, swiglu=True, interpolation="bicubic"),
    Known(
        "prov-gigapath",
        "prov-gigapath/prov-gigapath",
        1536,
        "Apache 2.0, with conditions: research only",
        interpolation="bicubic",
    ),
    Known("lunit-vits", "1aurent/vit_small_patch16_224.lunit_dino", 384, "Lunit's non-commercial licence", _LUNIT),
    Known("kaiko-vits16", _KAIKO.format("small_patch16"), 384, "kaiko.ai's non-commercial licence", _HALVES),
    Known("kaiko-vitb16", _KAIKO.format("base_patch16"), 768, "kaiko.ai's non-commercial licence", _HALVES),
)


def find_known(name: str) -> Known | None:
    """By a short name in any spelling, by its repository, or by a folder that is named as the repository is."""
    for known in KNOWN:
        spellings = (known.name, *known.aliases, known.repository, known.repository.partition("/")[2])
        if _plain(name) in map(_plain, spellings):
            return known
    return None


def same_encoder(one: str, other: str) -> bool:
    """Whether two programs mean one encoder by these names."""
    return _plain(one) == _plain(other) or find_known(one) is find_known(other) is not None


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).casefold()
