"""Layers on ordered axes and on values that can only be compared."""
