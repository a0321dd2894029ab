"""Reference implementations of our layers, which take our weights."""
