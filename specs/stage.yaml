# STAGE (Shen et al. 2025): classifies the nodes of a graph with any columns, known only by order or equality.
# Each edge has a small graph on (end, column), which a GINE turns into the edge's feature. A second GINE runs
# on the whole graph and sees only those features. The norms are additions; `instance_norm` is per graph.
group: S_n x S_f
inputs:
  x: {axes: [n, f], values: mixed}
  edges: {axes: [n, n], sparse: true}
layers:
  - {frequencies: {of: conditional, over: edges}, from: x, name: arcs}  # [edges, ends, f, ends, f]
  - {frequencies: {of: marginal, over: edges}, from: x}                 # [edges, ends, f]
  - {mlp: {hidden: [], channels: 32}, name: v}
  - repeat:
      times: 2
      carry: [v]
      layers:
        - {mlp: {hidden: [], channels: 32}, from: arcs}
        - add: {with: v, onto: [0, 3, 4]}
        - relu
        - contract: "eaibj->eai"
        - add: v
        - mlp
        - layer_norm
  - contract: "eai->e"
  - {instance_norm: {}, name: features}

  - {table: {axes: [n], channels: 32}, name: h}
  - repeat:
      times: 2
      carry: [h]
      layers:
        - {propagate: {with: features, message: add, activation: relu}, from: h}
        - add: h
        - mlp
        - instance_norm
        - relu
  - mlp: {hidden: [], channels: 2}
