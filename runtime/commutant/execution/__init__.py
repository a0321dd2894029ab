"""Runs an execution plan: call graphs, their derivatives, and the autograd regions that launch kernels."""
