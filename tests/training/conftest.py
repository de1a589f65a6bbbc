import cv2
import pytest

from tests.support.synthetic import COLOURS, picture


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Class folders of five images each, 192 x 128 px. `list.csv` makes each pair of them a patient, at 2 um/px."""
    root = tmp_path_factory.mktemp("images")
    rows = ["path,label,group,mpp"]
    for label in COLOURS:
        (root / label).mkdir()
        for number in range(5):
            pixels = picture(192, 128, (label, (0, 4 + number, 192, 128)))
            cv2.imwrite(str(root / label / f"{number}.png"), pixels[..., ::-1])
            rows.append(f"{label}/{number}.png,{label},{label}-{number // 2},2")
    (root / "list.csv").write_text("\n".join(rows))
    return root
