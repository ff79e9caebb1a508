"""What every back end does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum

from qgen.arrays.view import View
from qgen.codegen.plan import Module, Plan
from qgen.ir.schedule import Schedule
from qgen.ir.target import Target


class Outcome(Enum):
    DONE = "The launches have run, or are on their stream."
    CAPTURED = "They have gone into a CUDA graph."
    REFUSED = "A kernel has found the call's indices wrong, and nothing is written."


DONE, CAPTURED, REFUSED = Outcome

# It takes the call's part of Args, the arrays that this points at, and the array whose stream the call follows.
Launcher = Callable[[bytes, Sequence[View], View], Outcome]


class Backend(ABC):
    name: str  # This is as the user writes it: "cpu", "cuda", "sim:sm_80".
    target: Target
    device: int | None = None  # Its arrays must lie here.

    @property
    @abstractmethod
    def processors(self) -> int:
        """SMs, or CPU threads."""

    @property
    @abstractmethod
    def device_name(self) -> str:
        """The processor and its target, as reports and stored tunings name it."""

    @property
    def tuned_as(self) -> tuple[str, ...]:
        """The devices whose stored tunings it takes. A later one's come first."""
        return (self.device_name,)

    def heeds(self, tuned: Schedule) -> bool:
        return True

    @abstractmethod
    def load(self, module: Module) -> object:
        """Compiles `module`, or finds it compiled."""

    def store(self, module: Module) -> None:
        """Puts all that `module` needs on disk. CuPy does so as it loads, in a folder of its own."""
        self.load(module)

    @abstractmethod
    def launcher(self, plan: Plan, fields: Sequence[str], processors: int) -> Launcher:
        """Loads the plan's kernels, and does all else for its launches that no call's values change.

        `fields` name the arrays that the launcher will get.
        """

    def copy(self, to: View, source: View, like: View) -> None:
        """Copies and converts elements, in order with the launches that follow `like`."""
        to.numpy()[...] = source.numpy()

    def synchronize(self, like: View) -> None:
        """Waits for the work on `like`'s stream, unless that is being captured. On the host there is none."""
        return
