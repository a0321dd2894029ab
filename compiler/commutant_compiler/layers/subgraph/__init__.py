"""Layers on families of subgraphs."""
