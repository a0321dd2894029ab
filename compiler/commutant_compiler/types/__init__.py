"""Groups, and the types of the tensors that they act on."""
