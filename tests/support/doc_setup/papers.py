PARSE_ONLY = r"^(export|search)\b"  # they need runs on the public datasets, or an hour
