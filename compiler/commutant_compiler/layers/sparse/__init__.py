"""Layers that follow the edges of a graph."""
