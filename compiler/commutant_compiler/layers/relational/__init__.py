"""Layers for knowledge graphs."""
