"""Reading and validating specs."""
