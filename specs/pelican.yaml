# PELICAN (Bogatskiy et al. 2022): messages on pairs of particles, then 2->2 maps with several aggregators.
# Pass `sizes` for the masks. Unlike the paper's, it has no dropout and no learned powers of the set's size.
group: S_n
inputs:
  x: {order: 2, channels: 8}  # an embedding of the particles' pairwise Lorentz products
blocks:
  message: [{mlp: {hidden: [], channels: 24}}, leaky_relu, batch_norm]
layers:
  - repeat:
      times: 3
      layers:
        - block: message
        - linear: {order: 2, channels: 32, reduce: [mean, max]}
        - leaky_relu
  - block: message
  - linear: {order: 0, channels: 32, reduce: [mean, max, min]}
  - leaky_relu
  - mlp: {hidden: 32, channels: 2, activation: leaky_relu}
