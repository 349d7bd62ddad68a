from support.colour_bundles import write_class_images

from edge.datasets.indexing import ClassImage, read_image_table, write_listing


def prepare_command(command, directory, row):
    if command.startswith("train my-set"):
        for split_index, split in enumerate(("train", "val", "test")):
            seeds = range(4 * split_index, 4 * split_index + 4)
            for class_name in ("healthy", "purple_spot"):
                write_class_images(directory / "my-set" / split, class_name, seeds)
    if command.startswith("label photos"):
        table_path = directory / "photos/labels.csv"
        paths = sorted(sample.path for sample in read_image_table(table_path))
        write_listing(table_path, map(ClassImage, paths, ("healthy", "late_blight", "", "")))
