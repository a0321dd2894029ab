# Deep Sets (Zaheer et al. 2017): a set of 3-channel points to one invariant number.
group: S_n
inputs:
  x: {order: 1, channels: 3}
layers:
  - repeat:
      times: 3
      layers:
        - linear: {order: 1, channels: 32}
        - relu
  - linear: {order: 0, channels: 32}
  - relu
  - mlp: {hidden: 32, channels: 1}
