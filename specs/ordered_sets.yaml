# A set whose elements have a key, such as a time, of which only the order counts: one number for each element.
# Each layer has the four maps self, ties, smaller and larger, at the cost of one sort and prefix sums.
group: S_n
inputs:
  x: {order: 1, channels: 3}
  key: {order: 1, values: ordered}
layers:
  - repeat:
      times: 3
      layers:
        - linear: {order: 1, channels: 32, key: key}
        - relu
  - mlp: {hidden: 32, channels: 1}
