# Learning which symmetries hold (Mouli and Ribeiro 2021): ten numbers, whose neighbors may or may not swap.
group:
  position:
    candidates:
      swap_0_1: {generators: [[1, 0, 2, 3, 4, 5, 6, 7, 8, 9]]}
      swap_1_2: {generators: [[0, 2, 1, 3, 4, 5, 6, 7, 8, 9]]}
      swap_2_3: {generators: [[0, 1, 3, 2, 4, 5, 6, 7, 8, 9]]}
      swap_3_4: {generators: [[0, 1, 2, 4, 3, 5, 6, 7, 8, 9]]}
      swap_4_5: {generators: [[0, 1, 2, 3, 5, 4, 6, 7, 8, 9]]}
      swap_5_6: {generators: [[0, 1, 2, 3, 4, 6, 5, 7, 8, 9]]}
      swap_6_7: {generators: [[0, 1, 2, 3, 4, 5, 7, 6, 8, 9]]}
      swap_7_8: {generators: [[0, 1, 2, 3, 4, 5, 6, 8, 7, 9]]}
      swap_8_9: {generators: [[0, 1, 2, 3, 4, 5, 6, 7, 9, 8]]}
inputs:
  x: {order: 1, channels: 1}
layers:
  - linear: {order: 0, channels: 16, reduce: sum}
  - relu
  - linear: {order: 0, channels: 1}
