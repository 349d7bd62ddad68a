PARSE_ONLY = r"^export\b"  # it needs runs on the public datasets
