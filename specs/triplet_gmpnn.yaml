# Triplet-GMPNN (Ibarz et al. 2022): one step of a processor that learns algorithms, at width 32.
# A sum of affine maps keeps only one bias. The maximum over triplets takes n^2 memory.
group: S_n
inputs:
  x: {order: 1, channels: 32}  # the encoded nodes, pairs and graph
  e: {order: 2, channels: 32}
  g: {order: 0, channels: 32}
  s: {order: 1, channels: 32}  # the last step's state
blocks:
  narrow: [mlp: {hidden: [], channels: 8, bias: false}]
  wide: [mlp: {hidden: [], channels: 32, bias: false}]
layers:
  - {concat: s, name: z}

  - {block: narrow, from: z, name: z_i}
  - {block: narrow, from: z, name: z_j}
  - {block: narrow, from: z, name: z_k}
  - {block: narrow, from: e, name: e_ij}
  - {block: narrow, from: e, name: e_ik}
  - {block: narrow, from: e, name: e_jk}
  - {mlp: {hidden: [], channels: 8}, from: g, name: whole}
  - contract: {equation: "i,j,k,ij,ik,jk,->jk", combine: sum, reduce: max}
    from: [z_i, z_j, z_k, e_ij, e_ik, e_jk, whole]
  - mlp: {hidden: [], channels: 32}
  - {relu: {}, name: pairs}

  - {block: wide, from: z, name: sender}
  - {block: wide, from: z, name: receiver}
  - {mlp: {hidden: []}, from: g, name: context}
  - {block: wide, from: e}
  - add: {with: sender, onto: 0}
  - add: {with: receiver, onto: 1}
  - add: context
  - relu
  - mlp
  - {contract: {equation: "ij->j", reduce: max}, name: m}

  - {concat: m, from: z, name: heard}
  - mlp: {hidden: [], channels: 32}
  - relu
  - block: wide
  - bias: -3
  - {sigmoid: {}, name: gate}
  - {mlp: {hidden: [], channels: 32}, from: heard}
  - relu
  - {layer_norm: {}, name: candidate}
  - {scale: {initial: -1, learned: false}, from: s}
  - add: candidate
  - multiply: gate
  - {add: s, name: state}
outputs: [state, pairs]
