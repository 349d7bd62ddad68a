from support.processes import write_config


def prepare_command(command, directory, row):
    write_config(directory, "drive.mp4")
