# ISDEA+ (Gao et al. 2023): link prediction on new entities and new relations, from one view for each relation.
# Unlike the paper: it scores every answer to a query, not given triples, and asks for heads by the inverse
# relation; the streams start from one learned vector, not ones; and with inverse edges there is one distance.
group: S_n x S_r
inputs:
  facts: {axes: [n, n, r], sparse: true}
  anchor: {axes: [n], channels: 1}     # marks the query's entity
  relation: {axes: [r], channels: 2}   # marks its relation: channel 0 asks for tails, channel 1 for heads
blocks:
  stream:                              # three linear layers; the first takes the message that it is given
    inputs: [start, message, weights]
    layers:
      - {mlp: {with: message, hidden: []}, name: first}
      - {propagate: {weights: weights}, name: first_message}
      - {mlp: {with: first_message, hidden: []}, from: first, name: second}
      - {propagate: {weights: weights}, name: second_message}
      - {mlp: {with: second_message, hidden: []}, from: second, name: third}
      - {mlp: {with: [second, third], activation: tanh}, from: first}
layers:
  - {inverse_relations: {}, from: facts}
  - {degree_norm: symmetric, name: adjacency}
  - {inverse_relations: {}, from: relation, name: asked}
  - {table: {axes: [n], channels: 32}, name: start}

  - {propagate: {with: asked, weights: adjacency}, name: along_asked}
  - {block: {use: stream, with: [along_asked, adjacency]}, from: start, name: own}
  - {scale: {initial: -1, learned: false}, from: along_asked, name: less_asked}
  - {propagate: {weights: adjacency}, from: start}
  - {add: less_asked, name: along_others}
  - {block: {use: stream, with: [along_others, adjacency]}, from: start}
  - add: own
  - {mlp: {activation: tanh}, name: answers}

  - {distance: {over: adjacency, limit: 6}, from: anchor}
  - {mlp: {channels: 32, activation: tanh}, name: distances}
  - {select: anchor, from: answers, name: source}
  - {multiply: answers, name: pairs}
  - {mlp: {with: [answers, pairs, distances], hidden: 32, channels: 1, activation: tanh}, from: source}
