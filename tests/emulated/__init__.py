"""The `cpu` back end for instruction sets that this machine lacks: `pytest --emulate neon`, or `avx512`.

Each launch gets a copy of its arrays in one block of memory at a fixed address, and the block is copied back.
NEON needs Debian's qemu-user and g++-aarch64-linux-gnu; AVX-512 needs bochs, bochs-term and vgabios.
"""

import ctypes
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from qgen import store
from qgen.ir.target import Target
from qgen.runtime import cxx, host, select
from qgen.runtime.backend import DONE, REFUSED, Backend

FOLDER = Path(__file__).parent
BLOCK_ADDRESS, HEADER_BYTES = 0x4000000, 4096  # as in launch.h


class EmulatedBackend(Backend):
    name = "cpu"
    processors = property(lambda self: host.thread_count())
    device_name = property(lambda self: f"emulated {self.target}")

    def load(self, module):
        source = f"{self.adapt(module.source)}\n#define ENTRY {module.name}\n{(FOLDER / 'launch.h').read_text()}"
        flags = cxx.compile_flags(self.target, module.exact)

        def build():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "kernel.cpp").write_text(source)
                self.build(flags, folder)
                return Path(folder, "program").read_bytes()

        return store.fetch((source, *flags, *(path.read_text() for path in sorted(FOLDER.glob("*.*")))), build)

    def adapt(self, source):
        return source

    def launcher(self, plan, fields, processors):
        return lambda args, views, like: self.run(plan, bytearray(args), dict(zip(fields, views, strict=True)))

    def run(self, plan, args, views):
        block, places = bytearray(HEADER_BYTES), {}
        for name, view in views.items() if plan.launches else ():
            low, high = view.extent
            block += bytes(-len(block) % 64 + low % 64)
            places[name] = len(block), low, high - low
            address = BLOCK_ADDRESS + len(block) + view.address - low
            struct.pack_into("<Q", args, plan.main.module.signature.offsets[name], address)
            block += ctypes.string_at(low, high - low)
        for launch in plan.launches:
            written = [places[name] for name in launch.module.signature.written & places.keys()]
            begin, end = min(at for at, _, _ in written), max(at + size for at, _, size in written)
            header = struct.pack("<3q", begin, end, self.processors) + args
            header += launch.module.signature.pack_launch(launch.scalars)
            block[: len(header)] = header
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "program").write_bytes(self.load(launch.module))
                Path(folder, "block").write_bytes(block)
                output = self.execute(folder)
            found = re.search(rb"<<(\d)([a-p]*)>>", output)
            assert found, output[-3000:].decode(errors="replace")
            if found[1] != b"0":
                return REFUSED
            block[begin:end] = bytes.fromhex(found[2].translate(_TO_HEX).decode())
            for at, address, size in written:
                ctypes.memmove(address, bytes(block[at : at + size]), size)
        return DONE


_TO_HEX = bytes.maketrans(b"abcdefghijklmnop", b"0123456789abcdef")


def _run(folder, *command, **options):
    return subprocess.run(command, cwd=folder, capture_output=True, timeout=600, **options)


def _must(folder, *command):
    result = _run(folder, *command)
    assert result.returncode == 0, result.stderr.decode()[:3000]


class Qemu(EmulatedBackend):
    target = Target("neon")

    def build(self, flags, folder):
        _must(folder, "aarch64-linux-gnu-g++", *flags, "-static", "kernel.cpp", FOLDER / "hosted.cpp", "-o", "program")

    def execute(self, folder):
        Path(folder, "program").chmod(0o700)
        result = _run(folder, "qemu-aarch64", "program")
        return result.stdout + result.stderr


class Bochs(EmulatedBackend):
    """With no operating system. Bochs 2.7 lacks the bfloat16 instructions, and rounds float16's ties away from zero."""

    target = Target("avx512", ("vnni", "vbmi", "bf16"))

    def adapt(self, source):
        convert = "halves = Vec<uint16>{}; for (int i = 0; i < 32; i++) halves[i] = to_bfloat16(x[i / 16])[i % 16];"
        dot = "sum += Floats(Uints(a) << 16) * Floats(Uints(b) << 16);"
        dot += "sum += Floats(Ints(a) & -65536) * Floats(Ints(b) & -65536);"
        tie = "from_float16(result) - x == x - from_float16(result - 1)"
        source = re.sub(r'(asm\("vcvtps2ph.*)', rf"\1 result -= result & 1 & narrow(Uints({tie}));", source)
        source = source.replace("INLINE Halves to_float16", "INLINE Halves narrow(Uints);\nINLINE Halves to_float16")
        return re.sub(r'asm\("vdpbf16ps.*?\)\);', dot, re.sub(r'asm\("vcvtne2ps2bf16.*?\)\);', convert, source))

    def build(self, flags, folder):
        _must(folder, "g++", "-c", "-O1", "-ffast-math", "-mfpmath=387", "-fno-stack-protector", FOLDER / "bare.cpp")
        link = "-Wl,--oformat=binary,-N,--build-id=none,-Ttext=0x3f00000,-Tbss=0x200000"
        sources = FOLDER / "start.S", "kernel.cpp", "bare.o"
        _must(folder, "g++", *flags, "-fno-PIC", "-nostdlib", "-static", link, *sources, "-o", "program")

    def execute(self, folder):
        _must(folder, "g++", "-nostdlib", "-static", "-Wl,--oformat=binary,-Ttext=0xf0000,--build-id=none",
              FOLDER / "rom.S", "-o", "rom")  # fmt: skip
        program, block = (Path(folder, name).read_bytes() for name in ("program", "block"))
        Path(folder, "image").write_bytes(program.ljust(BLOCK_ADDRESS - 0x3F00000, b"\0") + block)
        Path(folder, "commands").write_text("continue\nquit\n")
        settings = [
            "megs: 256", "romimage: file=rom", "cpu: model=tigerlake, reset_on_triple_fault=0", "log: log",
            "optramimage1: file=image, address=0x3f00000", "port_e9_hack: enabled=1",
            "display_library: term", "speaker: enabled=0", "sound: driver=dummy",
        ]  # fmt: skip
        Path(folder, "settings").write_text("\n".join(settings) + "\n")
        result = _run(
            folder, "env", "TERM=dumb", "bochs", "-qf", "settings", "-rc", "commands", stdin=subprocess.DEVNULL
        )
        return result.stdout + result.stderr + Path(folder, "log").read_bytes()


EMULATORS = {"neon": Qemu, "avx512": Bochs}


def emulate(arch):
    """From now on, "cpu" means that emulator."""
    select.CpuBackend = lambda name, target: EMULATORS[arch]()
    select.forget()
