"""One module for each command, named after it. `run_command` is its Typer callback."""
