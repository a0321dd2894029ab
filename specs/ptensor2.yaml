# Second-order P-tensor network for molecules: each ring holds a value for every pair of its atoms.
# Rings receive messages from their bonds, and through all 63 maps from every overlapping ring.
group: S_n
inputs:
  x: {axes: [n], categories: 192}
  edges: {axes: [n, n], sparse: true, categories: 5}
families:
  atoms: nodes
  bonds: edges
  rings: {cycles: [3, 18]}
blocks:
  update:
    inputs: [messages, state]
    layers:
      - batch_norm
      - relu
      - mlp: {hidden: []}
      - add: {with: state}
  readout: [batch_norm, relu, {pool: sum}]
layers:
  - {embedding: 32, from: edges}
  - {linear: {family: bonds, overlap: inside, aggregate: mean}, name: b}
  - {embedding: 32, from: x, name: a}
  - {linear: {family: rings, order: 2}, name: r}
  - repeat:
      times: 3
      carry: [a, b, r]
      layers:
        - {linear: {family: bonds, bias: false}, from: a, name: ends}
        - {linear: {family: bonds, overlap: inside, bias: false}, from: r, name: around}
        - {mlp: {hidden: [], bias: false}, from: b}
        - add: {with: [ends, around]}
        - {block: {use: update, with: b}, name: b}

        - {linear: {family: atoms, bias: false}, from: b, name: incident}
        - {mlp: {hidden: [], bias: false}, from: a}
        - add: {with: incident}
        - {block: {use: update, with: a}, name: a}

        - {linear: {family: rings, order: 2, overlap: inside, bias: false}, from: b, name: sides}
        - {linear: {overlap: any, bias: false}, from: r}
        - add: {with: sides}
        - {block: {use: update, with: r}, name: r}
  - {block: readout, from: a, name: all_atoms}
  - {block: readout, from: b, name: all_bonds}
  - {block: readout, from: r}
  - mlp: {with: [all_atoms, all_bonds], hidden: 128, channels: 1}
