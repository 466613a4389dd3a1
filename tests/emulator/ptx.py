"""Translates a kernel's PTX to C, one statement for each instruction. An unknown one raises.

The C function runs one thread up to its next barrier, and on the next call resumes from there.
"""

import re

from tests.emulator import instructions

_TYPE = re.compile(r"[usbf](8|16|32|64)|pred")
_STATEMENT = re.compile(r"\$\w+:|[{}]|[@.\w][^;]*;")
_SPECIAL = {"tid.x", "ntid.x", "ctaid.x", "ctaid.y", "nctaid.x", "nctaid.y", "dynamic_smem_size"}
# Rounding to the nearest is C's way too. The others only help the card's caches and scheduler.
_WITHOUT_EFFECT = {"rn", "uni", "nc", "cs", "ca", "cg", "lu"}


def _members(vector):
    """The registers in "{%a, %b}", or the one in "%a"."""
    return re.findall(r"[^{},\s]+", vector)


def _filling(kind):
    """The type to write a value as. A narrow integer is extended to fill its register."""
    return kind if kind[0] == "f" else "u64"


class Entry:
    """What the head of a kernel declares."""

    def __init__(self, ptx):
        self.head, _, rest = re.sub(r"//.*", "", ptx).partition(".entry ")
        signature, brace, body = rest.partition("{")
        self.body, self.name = brace + body, signature.partition("(")[0].strip()
        self.target = re.search(r"\.target (\w+)", self.head)[1]
        self.parameters = re.findall(r"\.param \.[usb]64 (?:\.ptr |\.align \d+ )*(\w+)", signature)
        if len(self.parameters) != signature.count(".param"):
            raise NotImplementedError("a parameter is not of 64 bits")


class Translation:
    """`source` defines `kernel`, which needs `n_registers` and `local_bytes` for each thread."""

    def __init__(self, ptx):
        entry = Entry(ptx)
        self._offsets = {name: 8 * at for at, name in enumerate(entry.parameters)}
        shared = re.findall(r"\.extern \.shared \.align \d+ \.b8 (\S+)\[\]", entry.head)
        self._symbols = dict.fromkeys(shared, "SHARED_START")
        self._registers, self._scopes, self._barriers, self.local_bytes = {}, [], [], 0
        self._line = ptx.count("\n") - entry.body.count("\n") + 1
        statements, position = [], 0
        for found in _STATEMENT.finditer(entry.body):
            self._line += entry.body.count("\n", position, found.start())
            position, text = found.start(), " ".join(found[0].rstrip(";").split())
            try:
                statements.append(self._statement(text))
            except (KeyError, ValueError) as error:
                raise NotImplementedError(f"unknown PTX on line {self._line}: {text}") from error
        self.n_registers = len(self._registers)
        self.source = "\n".join(
            [
                '#include "runtime.h"',
                "int kernel(Thread *thread) {",
                "register Register *r = thread->registers;",
                "switch (thread->barrier) {",
                *(f"case {line}: goto after{line};" for line in self._barriers),
                "}",
                *statements,
                "}",
            ]
        )

    def _value(self, text, kind):
        """An operand as a C expression. A register can also be assigned to."""
        if text[1:] in _SPECIAL:
            return "thread->" + text[1:].replace(".", "_")
        if text in self._symbols:
            return self._symbols[text]
        if text[:2] in ("0f", "0d"):  # the bits of a float
            return f"((Register){{.u64 = 0x{text[2:]}}}).{kind}"
        if re.fullmatch(r"-?(0x[\da-fA-F]+|\d+)U?", text):
            return f"({kind}){text.rstrip('U')}ull"
        if text[0] == "!":
            return "!" + self._value(text[1:], kind)
        depths = [depth for depth, names in enumerate(self._scopes) if text in names]
        if not (depths or re.fullmatch(r"%[a-z_]+\d+|%SPL?", text)):
            raise KeyError(text)
        index = self._registers.setdefault((max(depths, default=0), text), len(self._registers))
        return f"r[{index}].{kind}"

    def _statement(self, text):
        if text.endswith(":"):
            return text + ";"
        if text[0] == "@":
            guard, _, rest = text[1:].partition(" ")
            return f"if ({self._value(guard, 'u8')}) {{ {self._statement(rest)} }}"
        if text == "{":
            self._scopes.append(set())
        elif text == "}":
            self._scopes.pop()
        elif text.startswith(".reg"):
            self._scopes[-1].update(text.replace(",", " ").split()[2:])
        elif found := re.fullmatch(r"\.local \.align \d+ \.b8 (\w+)\[(\d+)\]", text):
            self._symbols[found[1]], self.local_bytes = "0", int(found[2])
        elif not text.startswith(".pragma"):
            return self._instruction(text)
        return ""

    def _instruction(self, text):
        opcode, _, rest = text.partition(" ")
        operands = [each.strip() for each in re.findall(r"\{.*?\}|[^,\s][^,]*", rest)]
        parts = [each for each in opcode.split(".") if each not in _WITHOUT_EFFECT]
        words = [each for each in parts if not _TYPE.fullmatch(each)]
        types = [each for each in parts if _TYPE.fullmatch(each)]
        kinds = [each.replace("pred", "u8").replace("b", "u") for each in types]
        if "f16" in kinds:
            raise KeyError("f16")
        match words:
            case ["ret"] | ["exit"]:
                return "return FINISHED;"
            case ["bra"]:
                return f"goto {operands[0]};"
            case ["bar" | "barrier", "sync"]:
                return self._barrier()
            case ["bar" | "barrier", "red", "or"]:
                result, vote = (self._value(operands[at], "u8") for at in (0, -1))
                return f"thread->vote = {vote}; {self._barrier()} {result} = thread->vote;"
            case ["ld", *options]:
                return self._access(options, kinds[0], operands[1], operands[0], is_write=False)
            case ["st", *options]:
                return self._access(options, kinds[0], operands[0], operands[1], is_write=True)
            case ["cvta", *direction, space]:
                result, address = (self._value(each, kinds[0]) for each in operands)
                return f"{result} = {address} {'-' if direction else '+'} WINDOW({space.upper()});"
            case ["cvt"]:
                result = self._value(operands[0], _filling(kinds[0]))
                return f"{result} = ({kinds[0]}){self._value(operands[1], kinds[1])};"
            case ["mov"] if "{" in rest:
                return self._repack(kinds[0], *operands)
            case ["setp", comparison]:
                return self._formula(instructions.COMPARISONS[comparison], kinds[0], operands, "u8")
        name, (kind,) = ".".join(words), kinds
        formulas = instructions.ON_FLOATS if kind[0] == "f" else instructions.ON_INTEGERS
        formula = (instructions.ON_PREDICATES if types == ["pred"] else formulas)[name]
        result, others = "W" if "wide" in words else "T", instructions.OTHER_TYPES.get(name, {})
        return self._formula(formula, kind, operands, result, **others)

    def _barrier(self):
        self._barriers.append(self._line)
        return f"return {self._line}; after{self._line}:;"

    def _formula(self, formula, kind, operands, result_type, **other_types):
        bits = int(kind[1:])
        names = {"T": kind, "U": f"u{bits}", "W": f"{kind[0]}{2 * bits}", "N": str(bits)}
        for letter, operand in zip("abcd", operands[1:], strict=False):
            own = other_types.get(letter, kind)
            names[letter] = f"({self._value(operand, names.get(own, own))})"
        expression = re.sub(r"\b[abcdTUWN]\b", lambda found: names[found[0]], formula)
        return f"{self._value(operands[0], names.get(result_type, result_type))} = {expression};"

    def _repack(self, kind, target, source):
        """Splits a register into a vector of narrower ones, or joins them."""
        is_split = target[0] == "{"
        whole, vector = (source, target) if is_split else (target, source)
        bits = int(kind[1:]) // len(_members(vector))
        whole = self._value(whole, kind)
        parts = [
            (self._value(member, f"u{bits}"), at * bits)
            for at, member in enumerate(_members(vector))
            if member != "_"
        ]
        if is_split:
            return " ".join(f"{part} = {whole} >> {shift};" for part, shift in parts)
        return f"{whole} = {' | '.join(f'(u64){part} << {shift}' for part, shift in parts)};"

    def _access(self, options, kind, address, vector, is_write):
        base, _, offset = address.strip("[]").partition("+")
        (space,) = set(options) - {"v2", "v4"} or {"generic"}
        if space == "param":
            place = f"(void *)(thread->parameters + {self._offsets[base]} + {offset or 0})"
        else:
            start = f"{self._value(base, 'u64')} + {offset or 0}"
            size = len(_members(vector)) * int(kind[1:]) // 8
            arguments = f"{space.upper()}, {start}, {size}, {is_write:d}, {self._line}"
            place = f"thread->locate(thread, {arguments})"
        moves = [
            f"p[{at}] = {self._value(member, kind)};"
            if is_write
            else f"{self._value(member, _filling(kind))} = p[{at}];"
            for at, member in enumerate(_members(vector))
            if member != "_"
        ]
        return f"{{ {kind} *p = {place}; {' '.join(moves)} }}"
