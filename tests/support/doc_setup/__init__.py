"""Setup for the commands of one documentation page, in a module named after the page.

A module may define:
    prepare_command(command, directory, row): called before each command, to create the inputs that
        the page assumes. `command` is the text after "edge ", `directory` is the working directory
        and `row` is the fixture of that name.
    PARSE_ONLY: a regular expression for further commands whose options are parsed but not run.
    EXTRA_ARGUMENTS: a dict from a command's name to arguments that shorten its run.
"""
