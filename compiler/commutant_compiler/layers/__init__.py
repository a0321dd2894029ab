"""The layer registry. The categories are the sections of the generated layer reference."""

from commutant_compiler.layers.dense import (
    activations,
    attention,
    bilinear,
    channels,
    contract,
    dropout,
    embedding,
    joins,
    jumping_knowledge,
    least_squares,
    linear,
    mlp,
    module,
    norms,
)
from commutant_compiler.layers.ordered import ranks
from commutant_compiler.layers.relational import inverse_relations, marking, relation_graph, table
from commutant_compiler.layers.sparse import distance, edge_values, hubs, pooling, propagate
from commutant_compiler.spec.model import Repeat, UseBlock
from commutant_compiler.spec.options import EntryOptions

CATEGORIES: dict[str, list[type[EntryOptions]]] = {
    "Linear maps": [linear.Linear, mlp.Mlp, embedding.Embedding, least_squares.LeastSquares],
    "Activations": [*activations.ACTIVATIONS.values()],
    "Channel-wise layers": [
        dropout.Dropout,
        channels.Bias,
        channels.Scale,
        channels.HeadScores,
        channels.Differences,
        module.Module,
    ],
    "Normalization": [norms.LayerNorm, norms.InstanceNorm, norms.BatchNorm, norms.GraphNorm],
    "Joins": [
        joins.Add,
        joins.Subtract,
        joins.Multiply,
        joins.Maximum,
        joins.Concat,
        jumping_knowledge.JumpingKnowledge,
    ],
    "Products": [contract.Contract, bilinear.Bilinear, attention.Softmax, attention.Attention],
    "Sparse graphs": [
        propagate.Propagate,
        edge_values.Gather,
        edge_values.SelfLoops,
        edge_values.DegreeNorm,
        edge_values.EdgeSoftmax,
        pooling.Pool,
        pooling.Broadcast,
        distance.Distance,
        hubs.Hubs,
    ],
    "Knowledge graphs": [
        inverse_relations.InverseRelations,
        relation_graph.RelationGraph,
        marking.Mark,
        marking.Select,
        table.LearnedTable,
    ],
    "Ordered values": [ranks.Ranks, ranks.Frequencies],
    "Composition": [Repeat, UseBlock],
}
KINDS = {layer.kind: layer for layers in CATEGORIES.values() for layer in layers}
