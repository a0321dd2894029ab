"""Layers as IR programs."""
