"""Tensor metadata."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor's dtype, by name, its shape, with None where a size varies or is unknown, and how it is stored."""

    dtype: str
    shape: tuple[int | None, ...]
    kind: Literal["dense", "ragged", "sparse", "indexed_slices"] = "dense"

    def __repr__(self) -> str:
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]" if self.kind == "dense" else f"{self.kind} {self.dtype}[{sizes}]"
