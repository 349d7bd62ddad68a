"""Print what the first stage saves on each real drive, against uniform spraying at the base rate.

Usage: python benchmarks/savings.py DATA_DIRECTORY
"""

from __future__ import annotations

import argparse
from pathlib import Path

from corruptions import VIDEOS, create_video_config, read_video_frames

from edge.inference.model import find_bundle, load_model
from edge.simulation.example import apply_example_product
from edge.simulation.video_drive import simulate_frame_drive
from edge.simulation.world import STEP_M

BASE_L_HA = 300
RATES_BY_NAME = {
    "gap shut-off": {},
    "`full_cover = 0.6`": {"full_cover": 0.6},
    "`clean_l_ha = 200`": {"clean_l_ha": 200},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    data_directory = parser.parse_args().data_directory
    print("| video | rates | saved | raised, m | shut, m | of, m |\n|---|---|---|---|---|---|")
    for video in VIDEOS:
        model = load_model(find_bundle(None, video.crop))
        frames = read_video_frames(video, data_directory, model)
        for name, changes in RATES_BY_NAME.items():
            rates = {"base_l_ha": BASE_L_HA, "max_l_ha": 400, **changes}
            config = apply_example_product(create_video_config(video, rates=rates))
            rates_l_ha = simulate_frame_drive(model, config, frames).rates_l_ha
            step_counts = ((rates_l_ha > BASE_L_HA).sum(), (rates_l_ha == 0).sum(), rates_l_ha.size)
            lengths = " | ".join(f"{STEP_M * count:.1f}" for count in step_counts)
            saved = 1 - rates_l_ha.mean() / BASE_L_HA
            print(f"| `{video.file_name}` | {name} | {saved:.1%} | {lengths} |", flush=True)


if __name__ == "__main__":
    main()
