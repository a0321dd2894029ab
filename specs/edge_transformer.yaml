# Edge transformer (Bergen et al. 2021): each pair (i, j) attends over the nodes k between them.
group: S_n
inputs:
  x: {order: 2, channels: 8}  # the adjacency matrix, then 7 one-hot node labels on the diagonal
blocks:
  triangular_attention:
    - {layer_norm: {}, name: h}
    - {mlp: {hidden: []}, name: query}
    - {mlp: {hidden: []}, from: h, name: key}
    - {mlp: {hidden: []}, from: h, name: left}
    - {mlp: {hidden: []}, from: h, name: right}
    - {attention: {equation: "ik,kj,ik,kj->ij", heads: 4}, from: [query, key, left, right]}
    - mlp: {hidden: []}
    - add: input
  feed_forward: [layer_norm, {mlp: {hidden: 64, activation: gelu}}, {add: input}]
layers:
  - mlp: {hidden: [], channels: 32}
  - repeat: {times: 3, layers: [block: triangular_attention, block: feed_forward]}
  - layer_norm
  - linear: {order: 0, channels: 32}
  - mlp: {hidden: 32, channels: 2, activation: gelu}
