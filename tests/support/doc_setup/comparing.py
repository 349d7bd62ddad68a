from support.colour_bundles import write_leaf_set, write_segmenter
from support.video_logs import write_video_log


def prepare_command(command, directory, row):
    if not (directory / "my-photos").exists():
        write_leaf_set(directory / "my-photos", (0.2, 0.4))
        write_segmenter(directory / "old-bundle", lesion_bias=-99)
        write_segmenter(directory / "new-bundle")
        write_video_log(directory / "logs", row)
