"""Layers on dense tensors, and the channel-wise layers that apply to any value."""
