"""What every back end does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from qgen.arrays.view import View
from qgen.codegen.plan import Module, Plan
from qgen.codegen.signature import Value
from qgen.ir.target import Target


class Backend(ABC):
    name: str  # as the user writes it: "cpu", "cuda", "sim:sm_80"
    target: Target
    device: int | None = None  # where its arrays must lie

    @property
    @abstractmethod
    def processors(self) -> int:
        """SMs, or CPU threads."""

    @property
    @abstractmethod
    def device_name(self) -> str:
        """The processor and its target, as reports and stored tunings name it."""

    @abstractmethod
    def load(self, module: Module) -> object:
        """Compiles `module`, or finds it compiled. `run` does so too, at first use."""

    @abstractmethod
    def run(self, plan: Plan, values: Mapping[str, Value], like: View) -> None:
        """Runs `plan` with `values` in its Args. `like` is the input whose library and stream the call follows."""
