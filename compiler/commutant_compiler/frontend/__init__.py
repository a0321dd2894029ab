"""The typed graph of a model's layers."""
