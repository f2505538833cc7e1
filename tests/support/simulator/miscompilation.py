"""Scans a kernel's machine code for the fault that ptxas 12.8 has in `wgmma` loops.

A descriptor is made of shared addresses and constants alone. ptxas sometimes lifts an addition to
it out of a loop, above its definition; it then holds an argument, a loaded value or nothing. So the
scan reads the code once from the top, and tracks which registers could be part of a descriptor.
"""

import re
import subprocess
import tempfile

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*(\S+)\s*(.*?) ?;")
_REGISTER = re.compile(r"\b(U?R)(\d+)")
_ARGUMENT_OR_BLOCK = re.compile(r"c\[0x0\]\[0x[2-9a-f]\w\w\]|SR_CTAID")
_NO_RESULT = ("ST", "RED", "BAR", "BRA", "LDGSTS", "WARP", "CALL", "RET", "EXIT", "UBLK", "UTMA")
_PREDICATE_FIRST = ("SHFL", "LOP3", "ULOP3", "R2UR")  # these may write one before their register


def inspect_binary(cubin, tool, *options):
    """What one of the CUDA tools that come with Triton prints about a compiled kernel."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        path = getattr(triton.knobs.nvidia, tool).path
        return subprocess.check_output(
            [path, *options, file.name], text=True, stderr=subprocess.PIPE
        )


def disassemble(cubin):
    return inspect_binary(cubin, "nvdisasm", "--print-code", "--no-dataflow")


def stale_descriptor(listing):
    """The address of a wgmma whose descriptor was built from a stale register, or None."""
    sound = {"RZ"}  # registers and stack slots that hold only shared addresses and constants
    for address, guard, opcode, text in _INSTRUCTION.findall(listing):
        operands = text.split(", ")
        if opcode.startswith("HGMMA"):
            first = int(re.search(r"gdesc\[UR(\d+)", text)[1])
            used = range(0 if "gdesc" in operands[1] else 2, 4)  # two for a, if shared; two for b
            if any(f"UR{first + i}" not in sound for i in used):
                return address
        elif opcode.startswith(("STL", "LDL")):
            _follow_spill(sound, opcode, operands)
        elif not opcode.startswith(_NO_RESULT):
            _follow_result(sound, bool(guard), opcode, operands)
    return None


def _registers_from(first, opcode):
    """The registers that an operand of this instruction covers."""
    pair = ".64" in opcode or "WIDE" in opcode or opcode == "CS2R"
    count = 4 if ".128" in opcode else 2 if pair else 1
    if found := _REGISTER.search(first):
        return [f"{found[1]}{int(found[2]) + i}" for i in range(count)]
    return ["RZ"] * count


def _follow_spill(sound, opcode, operands):
    load = opcode.startswith("LDL")
    place, register = operands[::-1] if load else operands
    fixed = re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", place)
    offset = int(fixed[1] or "0", 16) if fixed else -64  # any other address is no spill's
    for i, name in enumerate(_registers_from(register, opcode)):
        slot = f"stack{offset + 4 * i}"
        target, source = (name, slot) if load else (slot, name)
        if source in sound:
            sound.add(target)
        else:
            sound.discard(target)


def _follow_result(sound, guarded, opcode, operands):
    result, *rest = operands[int(opcode.startswith(_PREDICATE_FIRST) and "P" in operands[0]) :]
    if not _REGISTER.fullmatch(result):
        return
    sources, written = ", ".join(rest), _registers_from(result, opcode)
    foreign = opcode.startswith("LD") or _ARGUMENT_OR_BLOCK.search(sources)
    if not foreign and all(kind + number in sound for kind, number in _REGISTER.findall(sources)):
        sound.update(written)
    elif not guarded:
        sound.difference_update(written)
