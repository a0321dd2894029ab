# Exchangeable matrices (Hartford et al. 2018): rows and columns are permuted independently.
# Pools run over all entries, not only the observed ones as in the paper; a channel marks those.
group: S_n x S_m
inputs:
  x: {axes: [n, m], channels: 2}  # each entry's value, and 1 where it is observed
layers:
  - repeat:
      times: 3
      layers:
        - linear: {axes: [n, m], channels: 32}
        - leaky_relu
  - linear: {axes: [n, m], channels: 1}
