# Set transformer (Lee et al. 2019): two blocks of self-attention, then pooling by attention with one seed.
group: S_n
inputs:
  x: {order: 1, channels: 3}
blocks:
  self_attention:
    - {mlp: {hidden: []}, name: query}
    - {mlp: {hidden: []}, from: input, name: key}
    - {mlp: {hidden: []}, from: input, name: value}
    - {attention: {heads: 4}, from: [query, key, value]}
    - mlp: {hidden: []}
    - add: input
    - layer_norm
  feed_forward: [mlp, {add: input}, layer_norm]
layers:
  - mlp: {hidden: [], channels: 64}
  - {repeat: {times: 2, layers: [block: self_attention, block: feed_forward]}, name: encoded}
  # A learned seed's inner products with the keys are a linear map to one score for each head.
  - mlp: {hidden: [], channels: 4, bias: false}
  - {softmax: n, name: weights}
  - {mlp: {hidden: []}, from: encoded}
  - contract: {equation: "i,i->", with: weights, heads: 4}
  - mlp: {hidden: []}
  - layer_norm
  - block: feed_forward
  - mlp: {hidden: [], channels: 10}
