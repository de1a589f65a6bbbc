import pytest
from pydantic import ValidationError

from wsi_engine.model import Card

FIELDS = {
    "name": "a",
    "tile_width_px": 224,
    "tile_height_px": 224,
    "mpp": 0.5,
    "classes": ("fat", "stroma", "benign", "cancer"),
    "lesion_classes": ("benign", "cancer"),
    "carcinoma_classes": ("cancer",),
}


def test_severity_is_a_place_in_the_classes():
    card, harmless = Card(**FIELDS), Card(**FIELDS | {"lesion_classes": (), "carcinoma_classes": ()})
    assert (card.first_lesion, card.first_carcinoma) == (2, 3)
    assert (harmless.first_lesion, harmless.first_carcinoma) == (4, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": ("fat", "fat", "benign", "cancer")}, "must differ"),
        ({"classes": ("benign", "cancer")}, "must not be a lesion"),
        ({"classes": ("cancer", "benign", "fat", "stroma")}, "least to most severe"),
        ({"classes": ("fat", "stroma", "cancer", "benign")}, "least to most severe"),
        ({"classes": ("fat\n", "stroma", "benign", "cancer")}, "pattern"),
        ({"lesion_classes": ("bening", "cancer")}, "least to most severe"),
        ({"carcinoma_classes": ("fat",)}, "must be a lesion"),
        ({"mpp": float("nan")}, "finite"),
        ({"tile_width_px": 100_000}, "4096"),
        ({"overlapp": 0.5}, "overlapp"),
        ({"format_version": 2}, "format_version"),
        ({"int8": {"margin": 0, "rescored": 0, "tiles": 500, "agreement": 0.98, "largest_difference": 0.1}}, "0.99"),
    ],
)
def test_a_card_that_would_mislead_a_run_is_refused(changes, message):
    with pytest.raises(ValidationError, match=message):
        Card(**FIELDS | changes)
