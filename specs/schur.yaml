# Schur layers (Zhang et al. 2024) on a ring of six atoms: one weight matrix for each Laplacian eigenspace.
group:
  ring: {automorphisms: {name: cycle, size: 6}}
inputs:
  x: {order: 1, channels: 8}
layers:
  - linear: {order: 1, channels: 32, basis: spectral}
  - relu
  - linear: {order: 1, channels: 32, basis: spectral}
  - relu
  - linear: {order: 0, channels: 1}
