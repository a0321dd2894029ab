# A dense knowledge-graph model, equivariant to entities and to relations, that scores every triple.
group: S_n x S_r
inputs:
  x: {axes: [n, n, r], channels: 1}  # 1 where the triple (head, tail, relation) is known
layers:
  - linear: {axes: [n, n, r], channels: 16}
  - {relu: {}, name: h}
  - repeat:
      times: 2
      carry: [h]
      layers:
        - linear: {axes: [n, n, r], channels: 16}
        - relu
        - add: {with: h}
  - mlp: {hidden: 16, channels: 1}
