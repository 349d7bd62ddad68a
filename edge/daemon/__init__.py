"""The run loop, and the processes that it can kill: capture, inference and the broker."""
