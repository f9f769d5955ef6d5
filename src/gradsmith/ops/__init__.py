"""Each op in one place: its type rule, reference, gradient, and lowering or body.

Importing this package registers every built-in op. `op` reaches them by name.
"""

from typing import TYPE_CHECKING

from gradsmith.ops import catalog
from gradsmith.ops.namespace import Namespace
from gradsmith.ops.primitives import guards

__all__ = ["catalog", "guards", "op"]

if TYPE_CHECKING:
    from gradsmith.ops import catalog as op
else:
    op = Namespace()  # which also has the ops that users register
