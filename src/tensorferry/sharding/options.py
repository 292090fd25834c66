"""The options of a read. This module is quick to import, so that a client loads the planner only if it needs it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from tensorferry.frameworks import Framework, shards
from tensorferry.values.casts import CastOption
from tensorferry.values.trees import Path

# Keys or paths; the same, each with a NumPy index; or a predicate of a leaf's path.
type Selection = str | Iterable[Any] | Mapping[Any, Any] | Callable[[Path], Any] | None
type Rename = Callable[[str], Any] | Mapping[Any, Any] | None
# "out" casts each tensor to the dtype of its target.
type OutCastOption = CastOption | Literal["out"]


class ReadOptions(NamedTuple):
    """The arguments of a `get`."""

    to: Framework
    out: Any
    writable: bool
    device: Any
    cast: OutCastOption
    select: Selection = None
    subset: bool = False
    rename: Rename = None

    def needs_plan(self) -> bool:
        """Whether a value that is not sharded must be read by ranges too."""
        if self.select is not None or self.rename is not None or self.subset or isinstance(self.cast, str):
            return True
        if self.out is None:
            return self.device is not None and shards.needs_device_per_leaf(self.device)
        return self.cast is not None or shards.has_distributed_leaves(self.out)
