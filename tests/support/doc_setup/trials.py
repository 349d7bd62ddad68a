from support.trial_tables import write_leaf_scores


def prepare_command(command, directory, row):
    if command.startswith("trial"):
        write_leaf_scores(directory / "leaves.csv", {"2025-06-01": 0.4, "2025-06-15": 1})
