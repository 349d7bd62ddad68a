from support.synthetic_logs import create_machine_config, generate_drive_entries, write_log


def prepare_command(command, directory, row):
    if command.startswith(("map", "replay")) and not (directory / "logs").exists():
        (directory / "logs").mkdir()
        write_log(
            directory / "logs/000001.sqlite",
            create_machine_config(),
            generate_drive_entries(create_machine_config(), 12),
        )
