"""The few-shot paper's method and protocol. Only `edge episodes` imports this package."""
