"""XLA's literals and their LiteralProto form, without XLA."""

from tensorferry.xla.literal import Literal

__all__ = ["Literal"]
