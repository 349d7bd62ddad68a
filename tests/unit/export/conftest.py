import cv2
import pytest
from support.tiny_bundles import draw_frame


@pytest.fixture
def labelled_photos(tmp_path):
    """Class directories `red` and `blue`, of three photos each."""
    for label, colour_bgr in (("red", (50, 50, 170)), ("blue", (170, 50, 50))):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for seed in range(3):
            image_bgr = draw_frame(colour_bgr, (64, 64), seed)
            cv2.imwrite(str(tmp_path / "photos" / label / f"{seed}.png"), image_bgr)
    return tmp_path / "photos"


@pytest.fixture(scope="module")
def frames(tmp_path_factory, row):
    """A directory of unlabelled frames of a drawn row."""
    directory = tmp_path_factory.mktemp("frames")
    for index in range(8):
        frame_bgr = cv2.resize(
            row.render_view(0.45 * index)[0], (192, 128), interpolation=cv2.INTER_AREA
        )
        cv2.imwrite(str(directory / f"{index}.png"), frame_bgr)
    return directory
