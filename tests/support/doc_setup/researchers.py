from pathlib import Path


def prepare_command(command, directory: Path, row):
    (directory / "our-scale.toml").write_text(
        "grades = [0, 1, 2, 3, 4]\nedges_pct = [10, 25, 50]\n"
    )
