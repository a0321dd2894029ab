# Invariant graph network with order-3 hidden layers, which hold a state for each triple of nodes.
group: S_n
inputs:
  x: {order: 2, channels: 8}  # as for ign
layers:
  - linear: {order: 3, channels: 8}
  - relu
  - linear: {order: 3, channels: 8}
  - relu
  - linear: {order: 0, channels: 32}
  - relu
  - mlp: {hidden: 32, channels: 2}
