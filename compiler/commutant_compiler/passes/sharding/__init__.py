"""Splitting an axis over several processes: local programs, and the collectives between them."""
