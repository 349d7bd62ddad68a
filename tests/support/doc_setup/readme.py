from support.doc_setup.setup import assign_free_ports, write_drive_video


def prepare_command(command, directory, row):
    if command.startswith("init"):
        write_drive_video(directory, row)
    if command == "run":
        assign_free_ports(directory / "sprayer.toml")
