"""The losses of each task, and of distillation."""
