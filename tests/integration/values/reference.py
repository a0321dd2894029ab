"""Ranks and frequencies by comparing every pair of rows. It shares no code with the compiler."""

import numpy as np
import torch


def build_table_spec(values, *layers, sparse=False, **columns):
    inputs = {"x": {"axes": ["n", "f"], "values": values} | columns}
    if sparse:
        inputs["edges"] = {"axes": ["n", "n"], "sparse": True}
    return {"group": "S_n x S_f", "inputs": inputs, "layers": list(layers)}


def generate_table(row_count, column_count, seed=0):
    """Generate columns with few ties, many ties or a constant value, and with missing values."""
    rng = np.random.default_rng(seed)
    levels = rng.choice([1, 2, 5, 1000], column_count, p=[0.1, 0.2, 0.35, 0.35])
    x = rng.integers(levels, size=(row_count, column_count)) - 2.5
    x[rng.random(x.shape) < rng.choice([0, 0.3, 1], column_count, p=[0.45, 0.45, 0.1])] = np.nan
    return torch.from_numpy(x)


def _compute_fraction(count, total):
    return torch.from_numpy(count / np.maximum(total, 1))


def ranks(x, categorical):
    """Return rank fractions [rows, columns, 3] for x [rows, columns]."""
    x, ordered = x.numpy(), ~np.array(categorical, bool)
    value, other = x[:, None], x[None]
    counts = [(other < value) & ordered, other == value, (other > value) & ordered]
    return _compute_fraction(np.stack(counts, -1).sum(1), (x == x).sum(0)[:, None])


def frequencies(x, categorical):
    """Return [rows, columns, columns, 2]: joint frequency, and that of the first event given the second."""
    x = x.numpy()
    events = np.where(np.array(categorical, bool), x[None] == x[:, None], x[None] <= x[:, None]).astype(float)
    valid_mask = (x == x).astype(float)
    joint_counts = events.transpose(0, 2, 1) @ events
    return torch.stack(
        [
            _compute_fraction(joint_counts, valid_mask.T @ valid_mask),
            _compute_fraction(joint_counts, valid_mask.T @ events),
        ],
        -1,
    )
