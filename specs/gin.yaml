# Graph isomorphism network (Xu et al. 2019) that classifies graphs. The sizes are MUTAG's.
# Unlike the paper's, it has no batch norm, and one perceptron reads the sums of all iterations.
group: S_n
inputs:
  x: {axes: [n], channels: 7}
  edges: {axes: [n, n], sparse: true}
layers:
  - repeat:
      times: 3
      layers:
        # The perceptron's first matrix commutes with the sum, so it reduces the width before propagation.
        - {mlp: {hidden: [], channels: 64, bias: false}, name: h}
        - {scale: 1.0, name: own}  # 1 + epsilon
        - {propagate: sum, from: h}
        - add: {with: own}
        - bias
        - relu
        - mlp: {hidden: [], channels: 64}
        - relu
  - jumping_knowledge: concat
  - pool: sum
  - mlp: {hidden: 64, channels: 2}
