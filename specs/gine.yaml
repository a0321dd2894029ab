# `gin` with edge features (GINE; Hu et al. 2020) for molecules, with the residual steps of `ptensor`.
group: S_n
inputs:
  x: {axes: [n], categories: 192}
  edges: {axes: [n, n], sparse: true, categories: 5}
layers:
  - {embedding: 96, from: x, name: a}
  - repeat:
      times: 6
      carry: [a]
      layers:
        - {embedding: 96, from: edges, name: bonds}
        - {scale: 1.0, from: a, name: own}  # 1 + epsilon
        - {propagate: {with: bonds, message: add, activation: relu}, from: a}
        - add: {with: own}
        - mlp: {hidden: [], bias: false}
        - batch_norm
        - relu
        - mlp: {hidden: []}
        - add: {with: a}
  - batch_norm
  - relu
  - pool: sum
  - mlp: {hidden: 128, channels: 1}
