from functools import cache
from pathlib import Path

import pytest

from wsi_engine.backends import choice, driver
from wsi_engine.model import Card, NetworkSpec, load_model

XCEPTION = {
    "architecture": "legacy_xception",
    "taps": ["block8", "block9", "block10", "block11", "block12", "act3"],
    "hidden": [512, 512],
}
NETWORKS = {
    "svm": ("multiscale-svm", {"support_vectors": 300}, (512, 512)),
    "xception": ("multilevel", XCEPTION, (682, 512)),
    "small": ("multilevel", {"architecture": "test_resnet", "hidden": [16]}, (64, 48)),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WSI_ENGINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("WSI_ENGINE_PRECISION", raising=False)
    choice._open.cache_clear()
    yield
    choice._open.cache_clear()


@pytest.fixture
def no_gpu():
    if not driver.why_no_gpu():
        pytest.skip("needs a machine without a GPU, or an empty CUDA_VISIBLE_DEVICES")


@pytest.fixture
def gpu(no_gpu, monkeypatch):
    """The stand-in. Its addresses are made up, so it must never meet a real driver."""
    from tests.backends.stand_in import Gpu

    yield Gpu(monkeypatch)
    choice._open.cache_clear()


@pytest.fixture(scope="session")
def real_slide(request):
    demo = Path(request.config.rootpath, ".cache/CMU-1-Small-Region.svs")
    try:
        return request.getfixturevalue("data") / "regions/A03_0.svs"
    except pytest.skip.Exception:
        if not demo.exists():
            raise
        return demo


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A bundled model, or one of NETWORKS with random weights, by its name."""

    @cache
    def make(name):
        if name not in NETWORKS:
            return load_model(name)
        import torch

        from wsi_engine.model.convert.export import export_model
        from wsi_engine.model.networks import build_network

        kind, arguments, (width, height) = NETWORKS[name]
        torch.manual_seed(0)
        network = build_network(NetworkSpec(name=kind, arguments={"classes": 4, **arguments})).eval()
        card = Card(
            name=name,
            tile_width_px=width,
            tile_height_px=height,
            mpp=0.5,
            classes=("a", "b", "c", "d"),
            lesion_classes=("c", "d"),
            carcinoma_classes=("d",),
        )
        if name != "xception":
            _make_sensitive(network, card)
        return export_model(network, card, tmp_path_factory.mktemp(name))

    return make


def _make_sensitive(network, card):
    """A random network says the same of every tile, and would agree with anything. Scale its head to its features."""
    import numpy as np
    import torch

    from wsi_engine.model.drawn import drawn_tiles

    with torch.no_grad():
        if isinstance(head := network.head, torch.nn.Linear):
            features = network.embed(torch.from_numpy(np.stack(drawn_tiles(card))))
            head.weight *= 0.5 / head(features).std(dim=0).mean()
            head.bias -= head(features).mean(dim=0)
            return
        from wsi_engine.model.networks import load_network

        trained = load_network(load_model("multiscale-cnn")).state_dict()
        network.load_state_dict({name: value for name, value in trained.items() if "head" not in name}, strict=False)
        features = network.embed(torch.from_numpy(np.stack(drawn_tiles(card))))
        head.centre[:], head.scale[:] = features.mean(dim=0), 1 / features.var(dim=0).sum().sqrt()
        points = (features - head.centre) * head.scale
        head.vectors[:] = points[torch.arange(head.vectors.shape[1]) % len(points)].T
        head.weights.normal_(std=0.15)
