# ULTRA (Galkin et al. 2024): link prediction on any knowledge graph, with no weight for any entity or relation.
# As in the authors' code, the first end of an edge receives, and a head query marks the forward relation in the
# first stage: hence `context`. Unlike there, triples masked in training also leave the relation graph.
group: S_n x S_r
inputs:
  facts: {axes: [n, n, r], sparse: true}
  anchor: {axes: [n], channels: 1}     # marks the query's entity, or a fuzzy set of them
  relation: {axes: [r], channels: 2}   # marks its relation: channel 0 asks for tails, channel 1 for heads
  context: {axes: [r], channels: 2}    # marks the relation that the first stage starts from
blocks:
  update:
    inputs: [state, message]
    layers:
      - mlp: {with: message, hidden: []}
      - layer_norm
      - relu
      - add: state
layers:
  - {inverse_relations: {}, from: facts, name: edges}
  - {relation_graph: {}, name: meetings}

  - {inverse_relations: {}, from: context, name: start}
  - {mark: {channels: 64}, name: relations}
  - repeat:
      times: 6
      carry: [relations]
      layers:
        - {table: {over: meetings, channels: 64}, name: ways}
        - {propagate: {over: meetings, with: ways, to: source}, from: relations}
        - {mark: start, name: message}
        - {block: {use: update, with: message}, from: relations}

  - {inverse_relations: {}, from: relation, name: asked}
  - {select: asked, from: relations, name: query}
  - {mark: {with: query}, from: anchor, name: entities}
  - repeat:
      times: 6
      carry: [entities]
      layers:
        - {mlp: {}, from: relations, name: projected}
        - {propagate: {over: edges, with: projected, to: source}, from: entities}
        - {mark: {at: anchor, with: query}, name: message}
        - {block: {use: update, with: message}, from: entities}
  - mlp: {with: query, hidden: 128, channels: 1}
