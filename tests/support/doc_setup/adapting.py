import shutil

from support.colour_bundles import write_class_images, write_classifier
from support.processes import write_config

EXTRA_ARGUMENTS = {"adapt": "--bundle classifier/bundle"}


def prepare_command(command, directory, row):
    if not (directory / "classifier").exists():
        write_classifier(directory / "classifier")
        shutil.copytree(directory / "classifier/val", directory / "checked")
        shutil.rmtree(directory / "labelled")
        for name in ("healthy", "purple_spot"):
            write_class_images(directory / "labelled", name, range(3))
    if "drive.mp4" in command and not (directory / "drive.mp4").exists():
        row.write_video(directory / "drive.avi", 1.5, fps=6)
        (directory / "drive.avi").rename(directory / "drive.mp4")
        write_config(directory, "drive.mp4")
