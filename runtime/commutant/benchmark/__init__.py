"""Measurement of the error, time and memory of calls."""
