"""A document as LaTeX that compiles on its own. Each table can be copied into a paper, as can the methods."""

import re
import unicodedata
from dataclasses import replace

from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=15mm]{geometry}
\usepackage{booktabs,graphicx,longtable}
\begin{document}"""
_ESCAPES = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "-": "{-}",  # a row's end reads on to [ and *, and -- is a dash
    "×": r"$\times$",
    "±": r"$\pm$",
    "−": "$-$",
    "→": r"$\to$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "“": "``",
    "”": "''",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "…": r"\dots{}",
    "–": "--",
    "—": "---",
    "’": "'",
    "‘": "`",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "æ": r"\ae{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
"""LaTeX's accent command for each combining mark."""
_MOST_FLOATING_ROWS = 40
_FLOATS_AT_ONCE = 10
_WIDTH = 190
"""The characters that are still legible once a table is shrunk to the width of a page."""


def to_latex(document: Document, *, full: bool = False) -> str:
    """The decision, the methods and the main tables. With `full`, every table and note."""
    blocks = [_PREAMBLE, rf"\section*{{{_as_latex(document.title)}}}"]
    blocks += [rf"\textbf{{Incomplete:}} {_as_latex(lack)}" for lack in document.lacking]
    blocks += [rf"\textbf{{Warning:}} {_as_latex(warning)}" for warning in document.warnings]
    blocks += map(_as_latex, document.conclusions + document.findings)
    if document.methods:
        blocks.append(rf"\paragraph{{Methods.}} {_as_latex(document.methods)}")
    blocks += [rf"{{\small {_as_latex(note)}\par}}" for note in document.notes]
    tables = document.tables if full else document.main_tables
    parts = [part for table in tables for part in _for_a_paper(table, document).within(_WIDTH)]
    stem = re.sub("[^a-z0-9]+", "-", document.title.lower()).strip("-") or "sweep"
    for number, table in enumerate(parts, 1):
        blocks.append(_latex_table(table, f"tab:{stem}" if number == 1 else f"tab:{stem}-{number}"))
        if number % _FLOATS_AT_ONCE == 0:
            blocks.append(r"\clearpage")
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _for_a_paper(table: Table, document: Document) -> Table:
    """An ablation table with words for headings, and with a caption that says what it rests on."""
    if table.topic != "ablation":
        return table
    header = [
        heading if table.qualifies(place) else heading[:1].upper() + heading[1:].replace("_", " ")
        for place, heading in enumerate(table.header)
    ]
    model = document.facts.get("model")
    incomplete = "Some runs are lacking." if document.lacking else ""
    caption = " ".join(filter(None, [table.caption, document.sample_sizes, incomplete]))
    return replace(table, title=f"{table.title} for {model}" if model else table.title, header=header, caption=caption)


def _latex_table(table: Table, label: str) -> str:
    columns = "".join("l" if place in table.words else "r" for place in range(len(table.header)))
    header = " & ".join(map(_as_latex, table.header)) + r" \\"
    rows = [" & ".join(_cell(table, place, cell) for place, cell in enumerate(row)) + r" \\" for row in table.rows]
    caption = rf"\caption{{{_as_latex(f'{table.title}. {table.caption}'.strip())}}}\label{{{label}}}"
    if len(rows) > _MOST_FLOATING_ROWS:
        opening = [rf"{{\scriptsize\begin{{longtable}}{{{columns}}}", rf"{caption} \\", r"\toprule", header]
        opening += [r"\midrule\endfirsthead", r"\toprule", header, r"\midrule\endhead"]
        return "\n".join([*opening, *rows, r"\bottomrule", r"\end{longtable}}"])
    opening = [r"\begin{table}[!htbp]", r"\centering\small", caption]
    opening += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    opening += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*opening, *rows, r"\bottomrule", r"\end{tabular}}", r"\end{table}"])


def _cell(table: Table, place: int, text: str) -> str:
    """In a column of numbers, a hyphen is a minus sign."""
    return _as_latex(text if place in table.words else text.replace("-", "−"))


def _as_latex(text: str) -> str:
    return "".join(map(_latex_character, printable(text)))


def _latex_character(char: str) -> str:
    if char in _ESCAPES or char.isascii():
        return _ESCAPES.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    code = f"{ord(char):04X}"  # pdfLaTeX lacks most scripts, and shows a character's number in its place
    return rf'\ifdefined\Umathcode\symbol{{"{code}}}\else\textlangle U+{code}\textrangle{{}}\fi{{}}'
