"""Compare our four stain methods with TIAToolbox's and torchstain's on real H&E images.

    python benchmarks/stain_agreement.py TARGET IMAGE...

Run it from the repository's root with PYTHONPATH=. in an environment that has tiatoolbox and torchstain.
Every image is normalised to TARGET by each implementation. The table gives the mean absolute difference in 8-bit
levels, as the median and the largest over the images.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from tiatoolbox.tools.stainnorm import get_normalizer
from torchstain.numpy.normalizers import NumpyMacenkoNormalizer, NumpyReinhardNormalizer

from wsi_engine.arrays import Pixels
from wsi_engine.resample import resize
from wsi_engine.stain import StainSpec, fit_stain, make_targets

WHITE = (255, 255, 255)
METHODS = ("reinhard", "ruifrok", "macenko", "vahadane")
Normaliser = Callable[[Pixels], Pixels]


def read(path: Path) -> Pixels:
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise SystemExit(f"{path}: not an image.")
    return resize(image, 256, 256 * image.shape[0] // image.shape[1])


def ours(target: Pixels, method: str, like_peers: bool) -> Normaliser:
    """The peers take glass to be pure white, put no limit on gains and count pale pixels in their statistics."""
    parameters = {"max_gain": 100} if like_peers else {}
    if like_peers and method in ("reinhard", "ruifrok"):
        parameters["min_density"] = 1e-6
    spec = StainSpec(method=method, glass_level=255, **parameters)
    spec = spec.model_copy(update={"targets": make_targets(target, WHITE, spec)})
    return lambda image: fit_stain(image, spec, WHITE).apply(image)


def peers(target: Pixels) -> dict[tuple[str, str], Normaliser]:
    fitted = {method: get_normalizer(method) for method in METHODS}
    macenko, reinhard = NumpyMacenkoNormalizer(), NumpyReinhardNormalizer()
    macenko.fit(target.copy(), Io=255)
    for normaliser in (*fitted.values(), reinhard):
        normaliser.fit(target.copy())
    return {(method, "TIAToolbox"): normaliser.transform for method, normaliser in fitted.items()} | {
        ("reinhard", "torchstain"): reinhard.normalize,
        ("macenko", "torchstain"): lambda image: macenko.normalize(image, Io=255, stains=False)[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    arguments = parser.parse_args()
    np.random.seed(0)  # TIAToolbox's Vahadane draws from the global generator
    target = read(arguments.target)
    theirs = peers(target)
    mine = {method: [ours(target, method, like_peers) for like_peers in (True, False)] for method in METHODS}
    differences = defaultdict(list)
    for image in map(read, arguments.images):
        results = {key: normalise(image.copy()).astype(float) for key, normalise in theirs.items()}
        for (method, peer), result in results.items():
            candidates = [*(normalise(image) for normalise in mine[method]), results[method, "TIAToolbox"], image]
            differences[method, peer].append([np.abs(result - other).mean() for other in candidates])
    print("| Method | Peer | Ours, set as the peer | Ours, default limits | TIAToolbox | The image unchanged |")
    print("|---|---|---|---|---|---|")
    for (method, peer), rows in sorted(differences.items()):
        cells = [f"{np.median(column):.1f} ({max(column):.1f})" for column in zip(*rows, strict=True)]
        print(f"| {method} | {peer} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
