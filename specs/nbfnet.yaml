# NBFNet (Zhu et al. 2021): link prediction on new entities, with weights for each of a fixed set of relations.
# It sums messages where the paper's best model uses PNA, and its relation vectors do not depend on the query.
group:
  n: symmetric
  r: {trivial: 9}                      # the relations of WN18RR's first inductive split
inputs:
  facts: {axes: [n, n, r], sparse: true}
  anchor: {axes: [n], channels: 1}     # marks the query's entity
  relation: {axes: [r], channels: 2}   # marks its relation: channel 0 asks for tails, channel 1 for heads
layers:
  - {inverse_relations: {}, from: facts, name: edges}
  - {inverse_relations: {}, from: relation, name: asked}
  - table: {over: edges, channels: 64}
  - {select: asked, name: query}
  - {mark: {with: query}, from: anchor, name: entities}
  - repeat:
      times: 6
      carry: [entities]
      layers:
        - {table: {over: edges, channels: 64}, name: relations}
        - {propagate: {over: edges, with: relations, to: source}, from: entities}
        - {mark: {at: anchor, with: query}, name: message}
        - {mlp: {with: message, hidden: []}, from: entities}
        - layer_norm
        - relu
        - add: entities
  - mlp: {with: query, hidden: 128, channels: 1}
