# The C60 fullerene: features of atom pairs to one number, with the complete basis of its 120 symmetries.
group:
  atom: {automorphisms: c60}
inputs:
  x: {order: 2, channels: 2}
layers:
  - linear: {order: 1, channels: 16}
  - relu
  - linear: {order: 1, channels: 16}
  - relu
  - linear: {order: 0, channels: 1}
