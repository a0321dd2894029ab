# Graph convolutional network (Kipf and Welling 2017) that classifies nodes. The sizes are Cora's.
group: S_n
inputs:
  x: {axes: [n], channels: 1433}
  edges: {axes: [n, n], sparse: true, weighted: true}
layers:
  - {self_loops: {}, from: edges}
  - {degree_norm: symmetric, name: adjacency}
  - {mlp: {hidden: [], channels: 16, bias: false}, from: x}
  - propagate: {weights: adjacency}
  - bias
  - relu
  - dropout: 0.5
  - mlp: {hidden: [], channels: 7, bias: false}
  - propagate: {weights: adjacency}
  - bias
