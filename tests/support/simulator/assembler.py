"""Turns a kernel's PTX into the numbered instructions that machine.cpp loads."""

import ctypes
import re
import struct
from collections import defaultdict
from typing import NamedTuple

SHARED_BASE = 1024
POISON = 2**64 - 1  # what a register holds before it is written: NaN in every format
# The first registers. The machine fills the first three, and a launch the others.
SPECIAL = ("%tid.x", "%laneid", "%ctaid.x", "%nctaid.x", "%ntid.x")
_NO_RESULT = ("st", "cp", "red.", "bar", "bra", "wgmma", "call", "fence")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]+);)")  # a brace, a label or the rest
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_TABLE = re.compile(r"\.(?:global|const) .*?\.b8 ([\w$]+)\[(\d+)\] = \{(.*?)\}")


class Operand(NamedTuple):
    names: list[str]  # of registers, constants or symbols; a vector has several
    offset: int


class Instruction(NamedTuple):
    opcode: str
    guard: str | None
    negated: bool
    operands: list[Operand]
    source: str  # with its line number, for errors

    @property
    def written(self):
        return self.operands[0].names if self.operands else []

    @property
    def read(self):
        names = [name for operand in self.operands[1:] for name in operand.names]
        return [*names, self.guard] if self.guard else names


class Assembly:
    """A kernel's `instructions`, their `text` for the machine, and its registers' first values."""

    def __init__(self, ptx):
        ptx = re.sub(r"//.*|^[ \t]*\.(loc|file)[ \t].*", "", ptx, flags=re.M)
        entry = re.search(r"\.entry\s+\S+?\((.*?)\)[^{]*\{", ptx, re.S)
        parameters = re.findall(r"\.param\s[^,]*?([\w$]+)\s*(?:,|$)", entry[1].strip())
        self._symbols = {"global_smem": SHARED_BASE, "%tid.y": 0, "%tid.z": 0}
        self._symbols |= {name: 8 * i for i, name in enumerate(parameters)}
        self.tables = []  # constants in global memory, such as the digits of 2 / pi
        for name, size, data in _TABLE.findall(ptx):
            table = ctypes.create_string_buffer(bytes(map(int, data.split(","))), int(size))
            self.tables.append(table)
            self._symbols[name] = ctypes.addressof(table)
        self.local_bytes, self.instructions, self._labels = 0, [], {}
        self._read_body(ptx, entry.end())
        self.first_values = [0] * len(SPECIAL)
        self.text = "\n".join(self._numbered_lines())

    def _read_body(self, ptx, at):
        """A register that is declared inside braces gets a name of its own, as they may repeat."""
        scopes, line = [{}], ptx.count("\n", 0, at) + 1

        def scoped(name):
            return next((scope[name] for scope in reversed(scopes) if name in scope), name)

        while scopes:
            found = _STATEMENT.match(ptx, at)
            line, at = line + ptx.count("\n", at, found.end()), found.end()
            brace, label, statement = found.groups()
            if brace == "{":
                scopes.append({})
            elif brace:
                scopes.pop()
            elif label:
                self._labels[label] = len(self.instructions)
            elif statement.startswith(".reg") and "<" not in statement:
                names = re.sub(r"\.\w+", "", statement).replace(",", " ").split()
                scopes[-1].update({name: f"{name}@{at}" for name in names})
            elif local := re.match(r"\.local .*?([\w$]+)\[(\d+)\]", statement):
                self._symbols[local[1]] = self.local_bytes
                self.local_bytes += int(local[2])
            elif not statement.startswith("."):
                self.instructions.append(_parse(statement, line, scoped))

    def _first_value(self, name):
        if name[:2] in ("0f", "0F", "0d", "0D"):
            return int(name[2:], 16)
        if not (name[0].isdigit() or name[0] == "-"):
            return self._symbols.get(name, POISON)
        if "." in name:
            return struct.unpack("I", struct.pack("f", float(name)))[0]
        return int(name.rstrip("U"), 0) % 2**64

    def _temporaries(self):
        """The last use of each register that lives within one straight run of code."""
        targets, run = set(self._labels.values()), 0
        runs, last_use, written_first = defaultdict(set), {}, set()
        for i, instruction in enumerate(self.instructions):
            run += i in targets
            read, written = instruction.read, instruction.written
            if not instruction.guard and not instruction.opcode.startswith(_NO_RESULT):
                written_first.update(n for n in written if n not in last_use and n not in read)
            for name in read + written:
                runs[name].add(run)
                last_use[name] = i
            run += instruction.opcode.startswith("bra")
        return {name: last_use[name] for name in written_first if len(runs[name]) == 1}

    def _numbered_lines(self):
        """Temporaries share their numbers, which keeps a warp's registers in the CPU's cache."""
        temporaries, free = self._temporaries(), []
        numbers = {name: i for i, name in enumerate(SPECIAL)}

        def number(name):
            if name not in numbers and free and name in temporaries:
                numbers[name] = free.pop()
            elif name not in numbers:
                numbers[name] = len(self.first_values)
                self.first_values.append(self._first_value(name))
            return numbers[name]

        for i, instruction in enumerate(self.instructions):
            opcode, guard, negated, operands, _ = instruction
            fields = [opcode, number(guard) if guard else -1, int(negated), len(operands)]
            for names, offset in operands:
                if names[0] in self._labels:
                    fields += [self._labels[names[0]], 0]
                else:
                    fields += [offset, len(names), *map(number, names)]
            yield " ".join(map(str, fields))
            used = {*instruction.read, *instruction.written}
            free += sorted(numbers[name] for name in used if temporaries.get(name) == i)


def _parse(statement, line, scoped):
    negation, guard, opcode, rest = re.match(
        r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement, re.S
    ).groups()
    if opcode.startswith(("call", "st.param")):  # the only calls are those of failed assertions
        opcode, rest = "call", ""
    operands = []
    for text in _OPERAND.findall(rest):
        names, _, offset = text.strip("[]{} \t\n").partition("+")
        names = [scoped(name) for name in re.split(r"\s*[,|]\s*", names.strip())]
        operands.append(Operand(names, int(offset or "0", 0)))
    source = f"PTX line {line}: {' '.join(statement.split())[:200]}"
    return Instruction(opcode, guard and scoped(guard), bool(negation), operands, source)
