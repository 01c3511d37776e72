"""Writes what vulture needs to know of each Cython file, which it cannot read, as Python.

An outline has the file's functions and classes, each on its own line, and then every name that the
file uses. So a compiled module keeps Python code alive, and its own unused functions are found.

usage: outline_cython.py PACKAGE OUTPUT_FOLDER
"""

import re
import sys
from pathlib import Path

_PROSE = re.compile(r'""".*?"""|(?<!\S)#[^\n]*', re.DOTALL)
_DEFINITION = re.compile(
    r"^ *(?:(?:cdef )?class (\w+)|(?:async |c|cp)?def (?:[\w*. ]+[ *]|\([^()\n]*\) )?(\w+)\()",
    re.MULTILINE,
)
_ATTRIBUTE = re.compile(r"\.([A-Za-z_]\w*)")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


def outline(source: str, defines: bool) -> str:
    """A `.pxd` file only repeats the definitions of its `.pyx`, so `defines` is false for it."""
    code = _PROSE.sub(lambda prose: "\n" * prose[0].count("\n"), source)
    lines = [""] * (code.count("\n") + 1)
    for found in _DEFINITION.finditer(code) if defines else ():
        name = found[1] or found[2]
        if not name.startswith("__"):
            lines[code.count("\n", 0, found.start())] = f"def {name}(): ..."
    code = _DEFINITION.sub(
        lambda found: found[0][: found.start(found.lastindex) - found.start()], code
    )
    used = {*_ATTRIBUTE.findall(code), *_NAME.findall(code)}
    return "\n".join([*lines, *(f'getattr(_, "{name}")' for name in sorted(used))])


def main(package: str, output_folder: str) -> None:
    for path in (*Path(package).rglob("*.pyx"), *Path(package).rglob("*.pxd")):
        target = Path(output_folder, f"{path}.py")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(outline(path.read_text(), defines=path.suffix == ".pyx"))


if __name__ == "__main__":
    main(*sys.argv[1:])
