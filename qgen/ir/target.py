"""The machines that qgen generates code for."""

from dataclasses import dataclass

from qgen.ir import validate

# Shared memory in KiB: the most that one block may ask for, and what one SM has.
_SHARED_KIB = {
    "sm_75": (64, 64),
    "sm_80": (163, 164),
    "sm_86": (99, 100),
    "sm_89": (99, 100),
    "sm_90": (227, 228),
    "sm_90a": (227, 228),
    "sm_100": (227, 228),
    "sm_120": (99, 100),
}
# Float32 lanes in a vector, and vector registers.
_VECTORS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32)}

CUDA_ARCHS = tuple(_SHARED_KIB)
PORTABLE_ARCHS = tuple(arch for arch in CUDA_ARCHS if not arch.endswith("a"))  # Later GPUs run their code too.
CPU_ARCHS = tuple(_VECTORS)
AVX512_FEATURES = ("vnni", "vbmi", "bf16")


@dataclass(frozen=True)
class Target:
    """An instruction set: one of CUDA_ARCHS or CPU_ARCHS, with the optional extensions that kernels may use."""

    arch: str
    features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        validate.one_of("target", self.arch, CUDA_ARCHS + CPU_ARCHS)
        for feature in self.features:
            validate.one_of(f"a feature of {self.arch}", feature, AVX512_FEATURES if self.arch == "avx512" else ())
        self.__dict__["features"] = tuple(feature for feature in AVX512_FEATURES if feature in self.features)

    @classmethod
    def parse(cls, name: str) -> "Target":
        """From what `str` gives, as in "sm_90" or "avx512+vnni+bf16"."""
        arch, *features = name.split("+")
        return cls(arch, tuple(features))

    def __str__(self) -> str:
        return "+".join((self.arch, *self.features))

    @property
    def is_cuda(self) -> bool:
        return self.arch in _SHARED_KIB

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def has_wgmma(self) -> bool:
        return self == WGMMA

    @property
    def shared_bytes_per_block(self) -> int:
        return _SHARED_KIB[self.arch][0] * 1024

    def resident_blocks(self, shared_bytes: int) -> int:
        """How many blocks an SM's shared memory holds. From sm_80 on, the system takes 1 KiB of it for each."""
        most, whole = _SHARED_KIB[self.arch]
        return whole * 1024 // max(shared_bytes + (whole - most) * 1024, 1024)

    @property
    def lanes(self) -> int:
        return _VECTORS[self.arch][0]

    @property
    def vector_registers(self) -> int:
        return _VECTORS[self.arch][1]


WGMMA = Target("sm_90a")
WGMMA_REGISTERS = 168  # Each thread of three warpgroups has these at the launch, and they then trade them.
