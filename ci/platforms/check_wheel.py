"""Checks wheels: their size, their line tables, their CPU, and that large pages can load them."""

import io
import sys
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

LIMIT_BYTES = 5_000_000
# The ELF machine, and the largest page that its kernels use.
ARCHITECTURES = {
    "x86_64": ("EM_X86_64", 4096),
    "i686": ("EM_386", 4096),
    "aarch64": ("EM_AARCH64", 65536),
    "armv7l": ("EM_ARM", 65536),
}


def problems(wheel):
    machine, page_bytes = next(v for k, v in ARCHITECTURES.items() if wheel.stem.endswith(k))
    if wheel.stat().st_size > LIMIT_BYTES and "+debug" not in wheel.name:
        yield f"it is over {LIMIT_BYTES:,} bytes"
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.endswith(".so")]
        if not names:
            yield "it has no compiled module"
        for name in names:
            elf = ELFFile(io.BytesIO(archive.read(name)))
            if elf["e_machine"] != machine:
                yield f"{name} is for {elf['e_machine']}"
            if elf.get_section_by_name(".debug_line") is None:
                yield f"{name} has no line table"
            if any(each["p_align"] < page_bytes for each in elf.iter_segments("PT_LOAD")):
                yield f"{name} would not load with pages of {page_bytes} bytes"


if __name__ == "__main__":
    wheels = [Path(name) for name in sys.argv[1:]]
    for wheel in wheels:
        print(f"{wheel.stat().st_size:,} bytes: {wheel.name}")
    found = [f"{wheel.name}: {problem}" for wheel in wheels for problem in problems(wheel)]
    sys.exit("\n".join(found) or None)
