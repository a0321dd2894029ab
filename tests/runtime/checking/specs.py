"""Specs that only describe types."""


def create_signature_spec(group, source, target, channels=2):
    return {
        "group": group,
        "inputs": {"x": {"axes": list(source), "channels": channels}},
        "outputs": {"y": {"axes": list(target), "channels": channels}},
    }


def create_linear_spec(group, source, target, **options):
    return {
        "group": group,
        "inputs": {"x": {"axes": list(source), "channels": 2}},
        "layers": [{"linear": {"axes": list(target), "channels": 2, **options}}],
    }


WREATH = {"n": "symmetric", "m": {"within": "n"}}
SET = create_signature_spec("S_n", "n", "n")
POOLED = create_signature_spec("S_n", "n", "")
GRAPH = create_signature_spec("S_n", "nn", "nn")
NESTED = create_signature_spec(WREATH, "nm", "nm")
