"""Random valid specs of every family.

Layers are proposed with little regard for the type rules, and kept if the compiler accepts them. So a
composition that is accepted but cannot run is found too.
"""

import math

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.build import build_graph

CHANNELS = (2, 1, 2, 3, 4, 4, 6, 8, 17, 33)
AGGREGATES = ("sum", "mean", "max", "min")
ACTIVATIONS = ("relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "leaky_relu", "elu")
ENDPOINTS = ("source", "target", "relation")
MAX_ATTEMPTS = 10
# These bound the oracle's time.
MAX_ORDER, MAX_INDICES, MAX_MAPS, MAX_CHANNELS = 4, 5, 250, 70

FINITE = (
    {"cyclic": 3},
    {"cyclic": 4},
    {"cyclic": 1},
    {"dihedral": 2},
    {"dihedral": 5},
    {"trivial": 2},
    {"generators": [[1, 0, 3, 2], [2, 3, 0, 1]]},
    {"generators": [[1, 2, 0, 3]]},
    {"automorphisms": {"name": "cycle", "size": 4}},
    {"automorphisms": {"name": "star", "size": 4}},
    {"automorphisms": {"edges": [[0, 1], [1, 2]], "colors": ["H", "O", "H"]}},
    {"candidates": {"shift": {"cyclic": 3}, "swap": {"generators": [[1, 0, 2]]}}},
)
FAMILIES = (
    "edges",
    "nodes",
    {"cycles": [3, 4]},
    {"cycles": 3},
    {"paths": 3},
    {"stars": [3, 4]},
    {"cliques": [2, 3]},
    {"template": [[0, 1], [0, 2], [1, 2], [2, 3]]},
)

POINTWISE = ("activation", "activation", "mlp", "norm", "channelwise", "join", "join", "repeat", "block")
PRODUCTS = ("contract", "contract", "bilinear", "softmax", "attention", "least_squares")
MESSAGES = ("propagate", "propagate", "gather", "pool", "broadcast", "on_edges", "on_edges", "graph_norm")
KNOWLEDGE = ("linear", "linear", "relations", "relations", "mark", "select", "distance", "table")


def generate_spec(random, family):
    """`random` is a `random.Random`, or Hypothesis's substitute for one."""
    start, family_layers = SPEC_FAMILIES[family]
    builder = SpecBuilder(random, start(random))
    for index in range(random.randint(1, 4)):
        builder.add(random.choice(family_layers if index == 0 or random.random() < 0.5 else POINTWISE))
    return builder.build_spec()


def _sample_tensor_type(random, axes):
    return {"axes": list(axes), "channels": random.choice(CHANNELS)}


def _sample_axes(random, group, max_order):
    axes = []
    for _ in range(random.choice([order for order in (2, 1, 1, 2, 0, 3) if order <= max_order])):
        allowed = [a for a, f in group.items() if "within" not in f or f["within"] in axes]
        axes.append(random.choice(allowed))
    return axes


def _create_dense_spec(random, group):
    width = random.choice(CHANNELS)
    first = list(group) + [random.choice(list(group))] * (len(group) < 3 and random.random() < 0.5)
    inputs = {"x": {"axes": first, "channels": width}}
    for name in "yz"[: random.randint(0, 2)]:
        inputs[name] = {
            "axes": _sample_axes(random, group, 3),
            "channels": random.choice([width, width, 1, 2]),
        }
    if random.random() < 0.15:
        inputs["labels"] = {"axes": _sample_axes(random, group, 2), "categories": 3}
    return {"group": group, "inputs": inputs}


def _create_symmetric_spec(random):
    return _create_dense_spec(random, dict.fromkeys("nr"[: random.randint(1, 2)], "symmetric"))


def _create_nested_spec(random):
    extra_factors = random.choice(
        [{}, {}, {"k": {"within": "m"}}, {"k": {"within": "n"}}, {"r": "symmetric"}]
    )
    return _create_dense_spec(random, {"n": "symmetric", "m": {"within": "n"}, **extra_factors})


def _create_finite_spec(random):
    extra_factors = random.choice([{}, {"n": "symmetric"}, {"n": "symmetric"}, {"q": random.choice(FINITE)}])
    return _create_dense_spec(random, {"p": random.choice(FINITE), **extra_factors})


def _create_any_dense_spec(random):
    return random.choice(
        [_create_symmetric_spec, _create_symmetric_spec, _create_nested_spec, _create_finite_spec]
    )(random)


def _create_ordered_spec(random):
    spec = _create_dense_spec(
        random, {"n": random.choice(["symmetric", "symmetric", "ordered"]), "f": "symmetric"}
    )
    if spec["group"]["n"] == "symmetric":
        for name, axes in (("key", ["n"]), ("table", ["n", "f"])):
            spec["inputs"][name] = {"axes": axes, "values": random.choice(["ordered", "categorical"])}
    return spec


def _create_graph_spec(random, group, endpoints):
    x = _sample_tensor_type(random, "n")
    edges = {"axes": list(endpoints), "sparse": True}
    if random.random() < 0.6:
        edges["channels"] = random.choice([1, x["channels"], 2])
    return {"group": {"n": "symmetric", **group}, "inputs": {"x": x, "edges": edges}}


def _create_sparse_spec(random):
    group, endpoints = random.choice(
        [({}, "nn"), ({}, "nn"), ({"m": "symmetric"}, "nm"), ({"r": "symmetric"}, "nn")]
    )
    spec = _create_graph_spec(random, group, endpoints)
    if "r" in group:
        spec["inputs"]["x"]["axes"] = random.choice([["n", "r"], ["r", "n"]])
    if random.random() < 0.5:
        spec["inputs"]["y"] = _sample_tensor_type(random, [random.choice(["edges", "graphs", endpoints[1]])])
    return spec


def _create_knowledge_spec(random):
    spec = _create_graph_spec(
        random, {"r": random.choice(["symmetric"] * 3 + [{"trivial": 2}, {"cyclic": 3}])}, "nnr"
    )
    spec["inputs"]["z"] = {"axes": ["r"], "channels": spec["inputs"]["x"]["channels"] * random.choice([1, 2])}
    spec["inputs"]["anchor"] = {"axes": [random.choice("nnr")], "channels": 1}
    return spec


def _create_subgraph_spec(random):
    spec = _create_graph_spec(random, {}, "nn")
    spec["families"] = {name: random.choice(FAMILIES) for name in ("first", "second")}
    if random.random() < 0.25:
        spec["group"]["m"] = "symmetric"
        spec["inputs"]["members"] = {"axes": ["n", "m"], "sparse": True}
        spec["families"] = {
            "first": {"cycles": [3, 4], "over": "edges"},
            "second": {"domains": "members"},
        }
    return spec


# For each family: the function that creates its group and inputs, and its layer kinds.
SPEC_FAMILIES = {
    "symmetric": (_create_symmetric_spec, ("linear",)),
    "nested": (_create_nested_spec, ("linear",)),
    "finite": (_create_finite_spec, ("linear",)),
    "products": (_create_any_dense_spec, PRODUCTS),
    "mixed": (_create_any_dense_spec, (*POINTWISE, *PRODUCTS, "linear", "mark", "select", "table")),
    "ordered": (_create_ordered_spec, ("keyed", "keyed", "keyed", "counts", "counts", "contract")),
    "sparse": (_create_sparse_spec, (*MESSAGES, *MESSAGES, "linear", "distance", "contract", "softmax")),
    "knowledge": (_create_knowledge_spec, (*MESSAGES, *KNOWLEDGE)),
    "subgraphs": (
        _create_subgraph_spec,
        (*["on_families"] * 6, "in_subgraphs", "in_subgraphs", "pool", "broadcast"),
    ),
}


class SpecBuilder:
    """Builds a spec layer by layer. Each `propose_<kind>` returns candidate layers that read `source`."""

    def __init__(self, random, start):
        self.random, self.spec = random, {**start, "layers": []}
        self.types = build_graph({**start, "layers": ["relu"]}).inputs
        self.graph, self.latest, self.blocks = None, "x", {}
        # Values without rounding error, so that a step function of them is equal on every backend.
        self.exact = set(self.types)
        if self.types.pop("labels", None):
            self._try_append([{"embedding": self.types["x"].channels}], "labels")

    def add(self, kind):
        for attempt in range(MAX_ATTEMPTS):
            follows = attempt < 3 and self.random.random() < 0.8
            source = self.latest if follows else self._choose_value()
            if self._try_append(getattr(self, f"propose_{kind}")(source), source):
                return

    def build_spec(self):
        if not self.graph:
            self._try_append([{"tanh": {}}], "x")
        read = {value for node in self.graph.nodes for value in node.inputs}
        outputs = [
            name
            for name, value in self.graph.results.items()
            if value not in read or self.random.random() < 0.15
        ]
        # The order of a relation graph's edges is not specified.
        for name in [name for name in outputs if "relation_graph" in "".join(self.types[name].axes)]:
            outputs.remove(name)
            if self._try_append([{"pool": {"to": "target"}}], name) or self._try_append([{"tanh": {}}], "x"):
                outputs.append(self.latest)
        return {**self.spec, "outputs": outputs}

    def _try_append(self, layers, source):
        if not layers:
            return False
        name = f"v{len(self.spec['layers'])}"
        layers[-1]["name"] = name
        if "table" not in layers[0]:
            layers[0].setdefault("from", source)
        spec = {**self.spec, "layers": self.spec["layers"] + layers}
        spec |= {"blocks": dict(self.blocks)} if self.blocks else {}
        try:
            graph = build_graph({**spec, "outputs": [*(self.graph.results if self.graph else ()), name]})
        except SpecError:
            return False
        if not all(map(_is_small, graph.nodes)):
            return False
        self.spec, self.graph, self.latest = spec, graph, name
        self.types |= graph.outputs
        if source in self.exact and layers[0].keys() & {"self_loops", "inverse_relations", "relation_graph"}:
            self.exact.add(name)
        return True

    def _choose_value(self, predicate=lambda value_type: True):
        return self.random.choice([name for name, t in self.types.items() if predicate(t)] or ["x"])

    def _choose_edge_value(self):
        return self._choose_value(lambda t: t.axes[:1] and t.axes[0].startswith("edges"))

    def _sample_options(self, **choices):
        """Each option is omitted with probability 0.5."""
        return {key: self.random.choice(values) for key, values in choices.items() if self._sample_bool()}

    def _sample_bool(self):
        return self.random.random() < 0.5

    def _sample_output_axes(self, max_order):
        if "edges" in self.types:
            return self.random.choice([["edges"], ["edges"], ["n"], ["r"], ["n", "r"], ["r", "n"], []])
        return _sample_axes(self.random, self.spec["group"], max_order)

    def propose_linear(self, source):
        reductions = ["sum", "sum", "max", "min", ["mean", "max"], ["min", "sum"], ["sum", "max", "mean"]]
        options = self._sample_options(channels=CHANNELS, bias=[False, True], reduce=reductions)
        if "automorphisms" in str(self.spec["group"]) and self.random.random() < 0.4:
            return [{"linear": {**options, "basis": "spectral"}}]
        return [
            {
                "linear": {
                    **options,
                    "axes": self._sample_output_axes(MAX_INDICES - len(self.types[source].axes)),
                }
            }
        ]

    def propose_keyed(self, source):
        options = self._sample_options(channels=CHANNELS, bias=[False], reduce=["sum"], mean_over=["matches"])
        options |= {"key": "key"} if "key" in self.types else {}
        return [{"linear": {**options, "axes": self._sample_output_axes(4 - len(self.types[source].axes))}}]

    def propose_counts(self, source):
        of = self.random.choice(["marginal", "joint", ["joint", "conditional"], ["conditional", "joint"]])
        return [
            {"ranks": {}, "from": "table"} if self._sample_bool() else {"frequencies": of, "from": "table"}
        ]

    def propose_least_squares(self, source):
        targets = self._choose_value(lambda t: t.axes[:1] == self.types[source].axes[:1])
        return [{"least_squares": targets}] if source in self.exact else []

    def propose_activation(self, source):
        kind = self.random.choice(ACTIVATIONS)
        return [{kind: self.random.choice([0.3, 2.0]) if kind in ("leaky_relu", "elu") else {}}]

    def propose_mlp(self, source):
        options = self._sample_options(
            channels=CHANNELS, hidden=[[], [], 3, [2, 5]], activation=ACTIVATIONS, bias=[False, True]
        )
        return [{"mlp": options | (self._sample_join_options(source) if self._sample_bool() else {})}]

    def propose_norm(self, source):
        kind = self.random.choice(["layer_norm", "instance_norm", "batch_norm"])
        return [{kind: self._sample_options(affine=[False, True], eps=[0.1])}]

    def propose_channelwise(self, source):
        scale = self._sample_options(initial=[0.0, -1.5], learned=[False, True])
        choices = [{"bias": {}}, {"scale": scale}, {"dropout": 0.0}, {"module": "own"}, {"head_scores": 2}]
        return [self.random.choice([*choices, {"differences": {}}])]

    def _sample_join_options(self, source):
        others = [self._choose_value() for _ in range(self.random.choice([1, 1, 2]))]
        orders = [len(self.types[name].axes) for name in (source, *others)]
        onto = {"onto": self.random.sample(range(max(orders)), min(orders))}
        return {"with": others, **(onto if self._sample_bool() else {})}

    def propose_join(self, source):
        return [
            {
                self.random.choice(
                    ["add", "subtract", "multiply", "maximum", "concat"]
                ): self._sample_join_options(source)
            }
        ]

    def _sample_body(self, source):
        kinds = [
            self.propose_activation,
            self.propose_norm,
            self.propose_channelwise,
            lambda _: [{"linear": {}}],
            self.propose_join,
        ]
        return [self.random.choice(kinds)(source)[0] for _ in range(self.random.randint(1, 2))]

    def propose_repeat(self, source):
        options = {
            "times": self.random.choice([2, 1]),
            "share": self._sample_bool(),
            "layers": self._sample_body(source),
        }
        jump = [{"jumping_knowledge": self.random.choice(["concat", "max", "sum"])}]
        return [
            {"repeat": options | ({"carry": [source]} if self._sample_bool() else {})},
            *jump[: self._sample_bool()],
        ]

    def propose_block(self, source):
        name = f"b{len(self.spec['layers'])}"
        self.blocks[name] = [*self._sample_body(source), {"add": "input"}]
        return [
            {"block": {"use": name, "share": self._sample_bool()}} for _ in range(self.random.randint(1, 2))
        ]

    def _sample_equation(self, names):
        """Each axis has up to three letters."""
        alphabet, terms = {}, []
        for name in names:
            for axis in self.types[name].axes:
                alphabet.setdefault(axis, "abcdefghijklmnopqrstuvwxyz"[3 * len(alphabet) :][:3])
            choices = (
                alphabet[axis][: 2 + (len(self.types[name].axes) < 3)] for axis in self.types[name].axes
            )
            terms.append("".join(map(self.random.choice, choices)))
        letters = list(dict.fromkeys("".join(terms)))
        output = [letter for letter in letters if self._sample_bool()]
        if self.random.random() < 0.3:
            output = self.random.sample(output, len(output))
        if self.random.random() < 0.15:
            output += self.random.choice([*letters, "z"])
        return f"{','.join(terms)}->{''.join(output)}" if len(letters) <= MAX_INDICES else "too long"

    def propose_contract(self, source):
        others = [self._choose_value() for _ in range(self.random.choice([1, 1, 2, 0]))]
        options = self._sample_options(
            reduce=AGGREGATES, combine=["sum"], heads=[1, 2], per=["channel", "head"]
        )
        return [
            {"contract": {**options, "with": others, "equation": self._sample_equation([source, *others])}}
        ]

    def propose_bilinear(self, source):
        options = self._sample_options(channels=CHANNELS, max_cost=[1, 2], pairs=["all"], reduce=["sum"])
        return [
            {
                "bilinear": {
                    **options,
                    "with": self._choose_value(),
                    "axes": self._sample_output_axes(2),
                    "bias": self._sample_bool(),
                }
            }
        ]

    def propose_softmax(self, source):
        choices = ["channels", *range(len(self.types[source].axes))]
        over = self.random.sample(choices, self.random.randint(1, len(choices)))
        return [{"softmax": {"over": over, **self._sample_options(heads=[2])}}]

    def propose_attention(self, source):
        key = self._choose_value(lambda t: t.channels == self.types[source].channels)
        others = [key, *(self._choose_value() for _ in range(self.random.randint(1, 2)))]
        options = self._sample_options(heads=[1, 2], scale=[0.7])
        return [
            {"attention": {**options, "with": others, "equation": self._sample_equation([source, *others])}}
        ]

    def propose_propagate(self, source):
        options = self._sample_options(activation=["relu", "sigmoid", "tanh"], to=["target", "source"])
        options |= {
            "aggregate": self.random.choice([*AGGREGATES, "product"]),
            "over": self._choose_edge_value(),
        }
        if self._sample_bool():
            features = self._choose_value(lambda t: len(t.axes) == 1 and t.axes != ("n",))
            options |= {"with": features, "message": self.random.choice(["multiply", "add"])}
        options |= {"weights": options["over"]} if self._sample_bool() else {}
        return [{"propagate": {**options, "per_relation": self.random.random() < 0.4}}]

    def propose_gather(self, source):
        return [{"gather": {"end": self.random.choice(ENDPOINTS), "over": self._choose_edge_value()}}]

    def propose_pool(self, source):
        return [{"pool": {"aggregate": self.random.choice(AGGREGATES), **self._sample_options(to=ENDPOINTS)}}]

    def propose_broadcast(self, source):
        return [*self.propose_pool(source)[: self._sample_bool()], {"broadcast": self._choose_value()}]

    def propose_on_edges(self, source):
        by = self.random.choice(["symmetric", "both", "source", "target"])
        choices = [
            [{"edge_softmax": self.random.choice(ENDPOINTS)}],
            [{"self_loops": self._sample_options(fill=[0.5], existing=["keep"])}],
            # The root of a negative degree is an error.
            [*[{"relu": {}}] * (by not in ENDPOINTS), {"degree_norm": by}],
        ]
        return self.random.choice(choices[: 2 + (source in self.exact)])

    def propose_graph_norm(self, source):
        return [{"graph_norm": self._sample_options(affine=[False], eps=[0.1])}]

    def propose_relations(self, source):
        return [{self.random.choice(["inverse_relations", "inverse_relations", "relation_graph"]): {}}]

    def _choose_marks(self):
        return self._choose_value(lambda t: len(t.axes) == t.channels == 1)

    def propose_mark(self, source):
        options = self._sample_options(at=[self._choose_marks()], channels=[self.types[source].channels, 3])
        return [
            {
                "mark": options
                | ({"with": self._choose_value(lambda t: not t.axes)} if self._sample_bool() else {})
            }
        ]

    def propose_select(self, source):
        return [{"select": self._choose_marks()}]

    def propose_distance(self, source):
        options = {"limit": self.random.randint(1, 3), "over": self._choose_edge_value()}
        return [{"distance": options}] if source in self.exact else []

    def propose_table(self, source):
        shape = (
            {"over": self._choose_edge_value()}
            if self._sample_bool()
            else {"axes": self._sample_output_axes(2)}
        )
        return [{"table": {**shape, "channels": self.types[source].channels}}]

    def propose_on_families(self, source):
        options = self._sample_options(
            channels=CHANNELS,
            bias=[False, True],
            reduce=["sum"],
            aggregate=AGGREGATES,
            overlap=["inside", "inside", {"at_least": 2}],
            mix=["source", "overlap", "target"],
        )
        family = self.random.choice(["first", "second", "first", "second", "n", "edges"])
        orders = (
            [1, 0, 1, 2][: 3 + (not self.types[source].axes[0].endswith("_2"))]
            if self.types[source].axes
            else [0]
        )
        return [{"linear": {**options, "family": family, "order": self.random.choice(orders)}}]

    def propose_in_subgraphs(self, source):
        basis = self.random.choice(["partitions", "automorphisms", "spectral"])
        options = self._sample_options(
            channels=CHANNELS, bias=[False], reduce=["sum"], order=[1, 0, 2], sizes=[3]
        )
        lift = [{"linear": {"family": self.random.choice(["first", "second"]), "order": 1}}]
        return [*lift[: self.types[source].axes == ("n",)], {"linear": {**options, "basis": basis}}]


def _is_small(node):
    if basis := node.basis:
        if basis.size > MAX_MAPS or len(basis.in_axes + basis.out_axes) > MAX_INDICES:
            return False
        points = math.prod(part.inputs * part.outputs for part in basis.finite)
        widths = node.type.channels * math.prod(value.type.channels for value in node.inputs)
        if points > 1024 or basis.partitions.size * points * widths > 2**19:
            return False
    return len(node.type.axes) <= MAX_ORDER and node.type.channels <= MAX_CHANNELS
