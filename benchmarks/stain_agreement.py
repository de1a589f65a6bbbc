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

from wsi_engine.common.arrays import Pixels
from wsi_engine.geometry.resample import resize
from wsi_engine.stain import StainSpec, fit_stain, make_targets
from wsi_engine.stain.sample import stained_pixels

WHITE = (255, 255, 255)
METHODS = ("reinhard", "ruifrok", "macenko", "vahadane")
Normaliser = Callable[[Pixels], Pixels]


def read(path: Path) -> Pixels:
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise SystemExit(f"{path}: not an image.")
    small = resize(image, 256, 256 * image.shape[0] // image.shape[1])
    # The peers take glass to be white, so every implementation is given images in which it is.
    return np.minimum(small * (255 / np.percentile(small, 99, axis=(0, 1))), 255).astype(np.uint8)


def tissue_only(image: Pixels) -> Pixels:
    """The stained pixels as an image of their own, since the peers count glass in their statistics and we do not."""
    pixels = stained_pixels(image, WHITE, 0.5)
    return pixels[: len(pixels) // 10 * 10].reshape(-1, 10, 3)


def ours(target: Pixels, method: str) -> Normaliser:
    spec = StainSpec(method=method, glass_level=255)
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


def compare(target: Pixels, images: list[Pixels]) -> None:
    theirs, mine = peers(target), {method: ours(target, method) for method in METHODS}
    differences = defaultdict(list)
    for image in images:
        results = {key: normalise(image.copy()).astype(float) for key, normalise in theirs.items()}
        for (method, peer), result in results.items():
            others = mine[method](image), results[method, "TIAToolbox"], image
            differences[method, peer].append([np.abs(result - other).mean() for other in others])
    print("| Method | Peer | From ours | From TIAToolbox's | From the input |\n|---|---|---|---|---|")
    for (method, peer), rows in sorted(differences.items()):
        cells = [f"{np.median(column):.1f} ({max(column):.1f})" for column in zip(*rows, strict=True)]
        print(f"| {method} | {peer} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    arguments = parser.parse_args()
    np.random.seed(0)  # TIAToolbox's Vahadane draws from the global generator
    target, images = read(arguments.target), [read(path) for path in arguments.images]
    print(f"{len(images)} whole images")
    compare(target, images)
    print("\nTheir tissue only")
    compare(tissue_only(target), [tissue_only(image) for image in images])


if __name__ == "__main__":
    main()
