"""What every generated kernel is to the rest of a program."""

import dataclasses
from typing import Protocol

from kerasish.compiler.cpu.ir import Function
from kerasish.compiler.graph import Operand


class Recipe(Protocol):
    """All that a kernel's code depends on. Equal recipes share their code, whatever memory they work on."""

    def write(self, function: Function) -> None: ...


@dataclasses.dataclass(eq=False)
class Kernel:
    """A recipe, and the operands whose addresses it takes."""

    recipe: Recipe
    uses: list[Operand]
    writes: list[Operand]
    work: int
    # Whether it checks indices, and may set `ir.FAULT`.
    may_fault: bool = False
