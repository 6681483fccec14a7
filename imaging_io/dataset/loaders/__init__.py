"""A dataset as a framework's own input. Each module imports its framework alone."""
