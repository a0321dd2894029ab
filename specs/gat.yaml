# Graph attention network (Veličković et al. 2018) that classifies nodes. The sizes are Cora's.
# Unlike the paper's, it applies no dropout to the input features.
group: S_n
inputs:
  x: {axes: [n], channels: 1433}
  edges: {axes: [n, n], sparse: true}
layers:
  - {self_loops: {}, from: edges, name: looped}
  - {mlp: {hidden: [], channels: 64, bias: false}, from: x, name: h}
  - {head_scores: 8, name: sending}
  - {head_scores: 8, from: h, name: receiving}
  - {block: {use: attend, with: [sending, receiving, looped]}, from: h}
  - elu
  - dropout: 0.6
  - {mlp: {hidden: [], channels: 7, bias: false}, name: h2}
  - {head_scores: 1, name: sending2}
  - {head_scores: 1, from: h2, name: receiving2}
  - {block: {use: attend, with: [sending2, receiving2, looped]}, from: h2}
blocks:
  attend:
    inputs: [h, sending, receiving, looped]
    layers:
      - {gather: {end: source, over: looped}, from: sending, name: sent}
      - {gather: {end: target, over: looped}, from: receiving}
      - add: {with: sent}
      - leaky_relu: 0.2
      - edge_softmax
      - {dropout: 0.6, name: attention}
      - {propagate: {weights: attention}, from: h}
      - bias
