# Sets within sets within a set (Wang et al. 2020): pupils in classes in schools, each permuted independently.
group:
  school: symmetric
  class: {within: school}
  pupil: {within: class}
inputs:
  x: {axes: [school, class, pupil], channels: 3}
layers:
  - linear: {axes: [school, class, pupil], channels: 16}
  - relu
  - linear: {axes: [school, class], channels: 16}
  - relu
  - linear: {axes: [school], channels: 16}
  - relu
  - linear: {axes: [], channels: 1}
