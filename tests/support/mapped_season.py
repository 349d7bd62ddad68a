"""Two drives of one block, a fortnight apart, with evidence photos."""

import numpy as np
from support.synthetic_logs import create_machine_config, generate_drive_entries, write_log

from edge.control.events import JobChanged
from edge.field.entries import PhotoEntry
from edge.field.photo_masks import encode_photo

NAME = '=1+<b>"葡"&'
DATES = ("2026-06-01", "2026-06-15")


def write_season(directory, duration_s=40):
    """Mildew lies from 10 to 16 m up the first row, and on the second date to 22 m."""
    product = {"name": NAME, "dose_per_ha": 2, "unit": "kg", "registration_number": "W-1234"}
    config = create_machine_config(
        jobs=[{"name": NAME, "block": NAME, "product": product, "operator": "op-7"}]
    )
    masks = {name: np.zeros((128, 128), np.float32) for name in ("leaf", "treated", "untreated")}
    masks["leaf"][20:110] = 1
    masks["treated"][40:90, 40:90] = 1
    jpeg = encode_photo(np.full((200, 320, 3), (40, 120, 40), np.uint8), masks, 90)
    for run, date, end_m in zip("12", DATES, (16, 22), strict=True):
        events = [JobChanged(0.0, NAME)]
        entries = list(
            generate_drive_entries(
                config,
                duration_s,
                diseased_span_m=(10, end_m),
                camera_fault_span_m=(44, 50),
                events=events,
            )
        )
        photo = PhotoEntry(
            7.0, "left", "evidence", f"{run}/evidence/000001.jpg", 12.5, 20.0, "leaf_spot"
        )
        (directory / photo.file).parent.mkdir(parents=True)
        (directory / photo.file).write_bytes(jpeg)
        write_log(directory / f"{run}.sqlite", config, [*entries, (photo.at_s, photo)], date)
