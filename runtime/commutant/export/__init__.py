"""Exports a model as a package that runs without Commutant.

`collector` finds its programs, `package` and `kernels` serialize them, `vendoring` copies the modules that
run them, and `output_directory` writes the result.
"""
