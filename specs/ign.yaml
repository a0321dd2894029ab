# Invariant graph network (Maron et al. 2019): 2->2 layers that classify a graph.
group: S_n
inputs:
  x: {order: 2, channels: 8}  # the adjacency matrix, then 7 one-hot node labels on the diagonal
layers:
  - repeat:
      times: 3
      layers:
        - linear: {order: 2, channels: 32}
        - relu
  - linear: {order: 0, channels: 64}
  - relu
  - mlp: {hidden: 32, channels: 2}
