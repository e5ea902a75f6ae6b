"""Find the names that an object file needs from outside. LLVM loads one that lacks any, and it crashes when run."""

import struct

_ELF_SYMBOL_TABLE, _MACH_O_SYMBOL_TABLE = 2, 2


def undefined_symbols(code: bytes) -> set[str]:
    """Read a 64-bit little-endian object: Mach-O on macOS, and ELF elsewhere, Windows included."""
    starts = _in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)
    return {code[start : code.index(0, start)].decode() for start in starts}


def _in_elf(code: bytes) -> list[int]:
    start, size, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + size * index) for index in range(count)]
    _, offset, length, names = next(section for section in sections if section[0] == _ELF_SYMBOL_TABLE)
    symbols = struct.iter_unpack("<I2xH16x", code[offset : offset + length])
    return [sections[names][1] + name for name, section in symbols if name and not section]


def _in_mach_o(code: bytes) -> list[int]:
    start = 32
    while (command := struct.unpack_from("<6I", code, start))[0] != _MACH_O_SYMBOL_TABLE:
        start += command[1]
    offset, count, names = command[2:5]
    symbols = struct.iter_unpack("<IB11x", code[offset : offset + 16 * count])
    # Type 1 is external and in no section. Each name has an underscore in front.
    return [names + name + 1 for name, kind in symbols if kind == 1]
