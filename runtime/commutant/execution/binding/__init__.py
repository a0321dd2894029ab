"""A call's arguments: their names, shapes and padding."""
