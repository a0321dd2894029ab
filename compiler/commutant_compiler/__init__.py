"""Spec to source text, with no torch import.

Each stage imports only earlier ones: symmetry, spec, basis, ir, lowering, graph, rewrites, emit, explain.
"""
