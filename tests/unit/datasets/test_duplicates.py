import cv2
import numpy as np

from edge.datasets.duplicates import compute_thumbnail, group_duplicates


def test_resized_mirrored_and_recompressed_copies_form_one_group(row):
    images = [row.render_view(start_m)[0][:, :384] for start_m in (0, 0.7, 3.0, 3.5)]
    encoded = cv2.imencode(".jpg", images[0] // 2, (cv2.IMWRITE_JPEG_QUALITY, 30))[1]
    copies = [
        cv2.resize(np.rot90(images[0]), (150, 150)),
        images[0][:, ::-1],
        cv2.imdecode(encoded, cv2.IMREAD_COLOR),
    ]
    thumbnails = [compute_thumbnail(np.ascontiguousarray(image)) for image in images + copies]
    assert group_duplicates(thumbnails).tolist() == [0, 1, 2, 3, 0, 0, 0]
