import pytest

from tests.tissue.pictures import overview_of, pixels, stained


@pytest.fixture(scope="module", params=["made up", "real stroma", "real tumour"])
def field(request):
    """200 px of tissue, as under white light."""
    if request.param == "made up":
        return stained(amount=0.25)
    name = {"real stroma": "A03_5", "real tumour": "A03_8"}[request.param]
    image, _ = overview_of(request.getfixturevalue("data") / "regions" / f"{name}.svs", 0.467)
    return pixels(image[85:285, 85:285] * (255 / 222))
