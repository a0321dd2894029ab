"""Custom operators that mutate no argument and have no autograd rule.

`torch.library.custom_op` would wrap each call in Python checks that take as long as a small kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from commutant.execution.torch_compat import NAMESPACE, disable_dynamo, get_library_allowing_overwrite

Function = Callable[..., Any]


def register_custom_operator(
    name: str, implementation: Function, fake: Function, *tags: torch.Tag, batched: Function | None = None
) -> Callable[..., list[torch.Tensor]]:
    """`implementation`, whose annotations give the schema, must return tensors that own their memory."""
    library = get_library_allowing_overwrite(NAMESPACE, name)  # a module may be imported again
    schema = torch.library.infer_schema(implementation, mutates_args=(), op_name=name)
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    library.impl(name, disable_dynamo(implementation), "CompositeExplicitAutograd")
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    torch.library.register_fake(operator, fake, lib=library)
    if batched:
        torch.library.register_vmap(operator, batched, lib=library)
    return operator
