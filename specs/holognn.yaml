# HoloGNN (Bevilacqua et al. 2025): one representation for nodes, links and sets of nodes of any size.
# For a task of another order, keep all weights but the head's. The sizes are those of Cora's nodes.
# Unlike the authors' code, it takes regular graphs, where every node is a hub.
group: S_n x S_s
inputs:
  x: {axes: [n], channels: 1433}
  edges: {axes: [n, n], sparse: true}
  members: {axes: [n, s], sparse: true}   # an edge from each node of a set to that set
blocks:
  two_hops:
    inputs: [value, weights]
    layers:
      - propagate: {weights: weights}
      - propagate: {weights: weights}
layers:
  - {self_loops: {}, from: edges}
  - {degree_norm: symmetric, name: adjacency}
  - {mlp: {hidden: [], channels: 64, bias: false}, from: x}
  - propagate: {weights: adjacency}
  - bias
  - relu
  - dropout: 0.5
  - mlp: {hidden: [], channels: 63, bias: false}
  - propagate: {weights: adjacency}
  - {bias: {}, name: encoded}

  # Expansion: a view for each hub. The features are propagated once, since all views share them.
  - {hubs: 8, from: edges}
  - {block: {use: two_hops, with: adjacency}, name: marks}
  - {block: {use: two_hops, with: adjacency}, from: encoded}
  - concat: marks
  - {layer_norm: {}, name: views}

  # Reduction
  - propagate: {aggregate: product, over: members}
  - {contract: {equation: "ts->s", reduce: mean}, name: sets}
  - {mlp: {hidden: [], channels: 7}, name: head}
outputs: [head, sets]
