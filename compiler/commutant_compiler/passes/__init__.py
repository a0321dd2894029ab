"""Rewrites of IR programs, shared by the backends."""
