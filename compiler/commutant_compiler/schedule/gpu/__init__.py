"""Launches, tiles and grids of GPU kernels."""
