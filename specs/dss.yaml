# Deep Sets for symmetric elements (Maron et al. 2020): a set of cyclic signals that all shift together.
group:
  n: symmetric
  t: {cyclic: 16}
inputs:
  x: {axes: [n, t], channels: 1}
layers:
  - linear: {axes: [n, t], channels: 16}
  - relu
  - linear: {axes: [n, t], channels: 16}
  - relu
  - linear: {axes: [], channels: 1}
