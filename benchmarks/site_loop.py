"""Fine-tune a grape bundle on 20 frames of a new site, by the commands of docs/improving.md.

    python benchmarks/site_loop.py DATA BUNDLE SITE OUTPUT_DIRECTORY [--split val]

The gain on SITE counts only if BUNDLE was not trained on it; release 0.2.0's grape starter saw
neither site. The site's own masks stand in for a person's labels. `test` is for reporting only.
"""

from __future__ import annotations

import argparse
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from edge.cli.output import print_table
from edge.datasets.image_identity import read_image_identity
from edge.datasets.indexing import LESION, list_masked_images
from edge.datasets.label_files import get_default_label_path
from edge.datasets.label_format import serialize_label
from edge.datasets.label_masks import BITS, MaskLabel
from edge.files.atomic import write_atomically
from edge.files.tables import Row

DISEASED_CANOPY = "downy_canopy_masks"
SITES = (DISEASED_CANOPY, "vineyard_apulia")
FRAME_COUNT = 20
METRICS_BY_SET = {
    DISEASED_CANOPY: ("severity_error_pts", "foliage_iou"),
    "downy_severity": ("severity_error_pts", "subject_leaf_iou"),
    "vineyard_canopy": ("foliage_iou", "foliage_called_diseased_pct"),
    "vineyard_apulia": ("foliage_iou", "foliage_called_diseased_pct"),
}


def run_edge(*arguments: object) -> str:
    command = [sys.executable, "-m", "edge", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_labelled_frames(source_directory: Path, frames_directory: Path) -> None:
    """Copy FRAME_COUNT random frames, and store their masks as `edge label` does."""
    images = list_masked_images(source_directory)
    frames_directory.mkdir(parents=True, exist_ok=True)
    for index in np.random.default_rng(0).permutation(len(images))[:FRAME_COUNT]:
        image = images[index]
        path = Path(shutil.copyfile(image.path, frames_directory / image.path.name))
        mask = image.read_index_mask()
        bit_mask = BITS["foliage"] * (mask > 0) | BITS["lesion"] * (mask == LESION)
        label = MaskLabel("canopy", "done", bit_mask.astype(np.uint8), ("foliage", "lesion"))
        content = serialize_label(label, read_image_identity(path))
        write_atomically(get_default_label_path(path), content)


def compare_bundles(old: Path, new: Path, set_directory: Path, split: str) -> list[Row]:
    options = ["--canopy"] if set_directory.name == DISEASED_CANOPY else []
    output = run_edge("compare", old, new, set_directory, "--split", split, "--json", *options)
    metrics = json.loads(output)["metrics"]
    return [
        {"set": set_directory.name, "metric": name, **metrics[name]}
        for name in METRICS_BY_SET[set_directory.name]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("site", choices=SITES)
    parser.add_argument("output_directory", type=Path, help="A bundle in it is measured again.")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    options = parser.parse_args()
    frames_directory = options.output_directory / "frames"
    run_directory = options.output_directory / "run"
    new_bundle = options.output_directory / "site.zip"
    if not new_bundle.exists():
        write_labelled_frames(options.data_directory / options.site / "train", frames_directory)
        run_edge("train", frames_directory, "--start", options.bundle, "--out", run_directory)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"Training took {usage.ru_utime + usage.ru_stime:.0f} s of CPU time.", flush=True)
        run_edge("export", run_directory, "--out", new_bundle)
    print_table(
        row
        for name in METRICS_BY_SET
        for row in compare_bundles(
            options.bundle, new_bundle, options.data_directory / name, options.split
        )
    )


if __name__ == "__main__":
    main()
