"""Matrix factorisations, one matrix at a time.

On a CPU, JAX hands a stack of matrices to its thread pool and waits on a thread of the same pool.
As many such calls at once as there are cores never return.
"""

from collections.abc import Sequence
from typing import Any

import jax

FACTORISATIONS = {"cholesky", "triangular_solve", "lu", "eigh", "eig", "svd", "qr"}


def bind_in_turn(primitive: Any, stacks: Sequence, params: dict) -> Any:
    """`primitive.bind(*stacks, **params)`, for arrays that share their leading axes."""
    batch = stacks[0].shape[:-2]

    def together(*matrices: jax.Array) -> Any:
        return primitive.bind(*matrices, **params)

    def in_turn(*stacks: jax.Array) -> Any:
        flat = [stack.reshape(-1, *stack.shape[-2:]) for stack in stacks]
        results = jax.lax.map(lambda matrices: together(*matrices), flat)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    if not batch or not stacks[0].size:
        return together(*stacks)
    return jax.lax.platform_dependent(*stacks, cpu=in_turn, default=together)
