"""Sparse graphs at run time: reading a call, and the tables that are built once for each graph."""
