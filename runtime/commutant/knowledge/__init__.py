"""Knowledge graphs: files of triples, link prediction, filtered ranking and logical queries."""

from commutant.knowledge.graphs import KnowledgeGraph
from commutant.knowledge.predictor import LinkPredictor
from commutant.knowledge.queries import answer, parse_query
from commutant.knowledge.ranking import Answers, Ranking, degree_scorer, rank
from commutant.knowledge.training import training_steps
from commutant.knowledge.triples import KnowledgeError, Triple, read_triples
from commutant.knowledge.ultra import import_ultra

__all__ = [
    "Answers",
    "KnowledgeError",
    "KnowledgeGraph",
    "LinkPredictor",
    "Ranking",
    "Triple",
    "answer",
    "degree_scorer",
    "import_ultra",
    "parse_query",
    "rank",
    "read_triples",
    "training_steps",
]
