import shutil

from support.colour_bundles import write_leaf_set, write_segmenter
from support.processes import write_config
from support.tiny_bundles import copy_bundle
from support.video_logs import write_video_log

PARSE_ONLY = r"^(train|export)\b"  # test_improvement_loop.py runs them on labelled frames
EXTRA_ARGUMENTS = {
    "review": "--no-browser --bundle grape-nano",
    "label": "--no-browser --bundle grape-nano",
}


def prepare_command(command, directory, row):
    if (directory / "logs").exists():
        return
    (directory / "logs").mkdir()
    shutil.copy(write_video_log(directory / "logs", row), directory / "logs/000002.sqlite")
    write_segmenter(directory / "grape-nano")  # a local bundle takes precedence over the starter
    copy_bundle(directory / "grape-nano", directory / "site.zip")
    write_leaf_set(directory / "held-out", (0.2, 0.4))
    write_config(directory, "drive.avi", top='bundle = "current"')
    copy_bundle(directory / "grape-nano", directory / "current")
