"""Lets a guard of ours decide while torch.compile traces, and makes it one of the graph's guards.

Import it only then, since torch's compiler is slow to import.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo.comptime import comptime as while_tracing
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import ConstantVariable

from .reader import Reader

__all__ = ["TracedFrame", "while_tracing"]


class TracedFrame:
    """The function that called `while_tracing`. This takes what the callback is given."""

    def __init__(self, context: Any) -> None:
        self._translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def variable(self, name: str) -> Any:
        return self._translator.symbolic_locals[name].realize()

    def assign(self, name: str, constant: Any) -> None:
        self._translator.symbolic_locals[name] = ConstantVariable.create(constant)

    def guard(self, holds: Callable[..., bool], source: Any = None) -> None:
        """`holds` takes the object at `source`, if there is one."""

        def cutlass_glu_guard(builder: Any, guard: Any) -> None:
            code = [f"cutlass_glu_guard({builder.arg_ref(guard) if source else ''})"]
            builder.add_python_lambda_leaf_guard_to_root(code, code, {"cutlass_glu_guard": holds})

        install_guard((source or GlobalStateSource()).make_guard(cutlass_glu_guard))

    def has_written_to(self, reader: Reader) -> bool:
        """Whether the traced code has changed what was read. Real objects show that only after the graph."""
        effects = self._translator.output.side_effects
        containers = (item for item in reader.guard.objects() if issubclass(type(item), dict | list))
        tracked = (effects.id_to_variable.get(id(container)) for container in containers)
        return any(variable is not None and effects.is_modified(variable) for variable in tracked) or any(
            variable.source is not None and not reader.names.isdisjoint(written)
            for variable, written in effects.store_attr_mutations.items()
        )
