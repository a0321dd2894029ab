# GraphAny (Zhao et al. 2024): node classification on any graph, with no weight for any feature or class.
# Five linear models are fitted to the labeled nodes, and learned attention weighs three of them at each node.
# Pass each edge in both directions, without loops. Unlike the authors' code, the batch norm counts all nodes.
group: S_n x S_f x S_c
inputs:
  x: {axes: [n, f], channels: 1}
  edges: {axes: [n, n], sparse: true}
  labels: {axes: [n, c], sparse: true}   # an edge from each labeled node to its class
blocks:
  fit:
    - {least_squares: labels, name: coefficients}
    - {contract: "nf,fc->nc", from: [input, coefficients]}
layers:
  - {propagate: {aggregate: mean, over: edges}, from: x, name: near}
  - {propagate: {aggregate: mean, over: edges}, name: far}
  - {subtract: near, from: x, name: contrast}
  - {subtract: far, from: near, name: near_contrast}
  - {subtract: near_contrast, from: contrast, name: sharp}

  - {block: fit, from: x, name: fit_x}
  - {block: fit, from: near, name: fit_near}
  - {block: fit, from: far, name: fit_far}
  - {block: fit, from: contrast, name: fit_contrast}
  - {block: fit, from: sharp, name: fit_sharp}
  - {concat: {}, from: [fit_x, fit_near, fit_far], name: trusted}
  - {concat: [fit_contrast, fit_sharp], name: fits}

  - {differences: {}, name: gaps}
  - contract: {equation: "nc,nc->n", with: gaps}
  - scale: {initial: -1, learned: false}
  - softmax: {over: channels, heads: 5, entropy: 1}
  - mlp: {hidden: [], channels: 32}
  - relu
  - batch_norm
  - dropout: 0.5
  - mlp: {hidden: [], channels: 3}
  - scale: {initial: 0.2, learned: false}
  - softmax: channels
  - {contract: {equation: "n,nc->nc", with: trusted, per: head}, name: scores}
outputs: [scores, fits]
