"""The PyTorch functions that generated code calls. They work on any device and under any transform."""
