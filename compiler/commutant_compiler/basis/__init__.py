"""Bases of the equivariant linear maps between two types."""
