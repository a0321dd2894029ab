# Provably powerful graph network (Maron et al. 2019): matrix products make it as strong as 3-WL.
# Unlike the paper's, it normalizes each product, uses gelu, and reads out only the last block.
group: S_n
inputs:
  x: {order: 2, channels: 8}  # the adjacency matrix, then 7 one-hot node labels on the diagonal
blocks:
  product:
    - {mlp: {channels: 32, activation: gelu}, name: left}
    - {mlp: {channels: 32, activation: gelu}, from: input, name: right}
    - {contract: {equation: "ik,kj->ij", reduce: mean}, from: [left, right]}
    - instance_norm
    - mlp: {hidden: [], channels: 32, with: input}
layers:
  - repeat: {times: 3, layers: [block: product]}
  - gelu
  - linear: {order: 0, channels: 64}
  - gelu
  - mlp: {hidden: 32, channels: 2}
