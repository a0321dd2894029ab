"""Vector lanes and register blocks of CPU kernels."""
