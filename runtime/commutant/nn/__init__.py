"""The modules that users hold, and their parameters."""
