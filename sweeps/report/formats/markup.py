"""A document as Markdown, or as LaTeX that compiles on its own, with booktabs tables to copy into a paper."""

import re
import unicodedata

from sweeps.primitives.text import printable
from sweeps.report.document import Document, Table

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=15mm]{geometry}
\usepackage{booktabs,iftex,longtable}
% pdfLaTeX lacks most scripts, and shows a character's number in its place.
\newcommand{\unicodechar}[1]{\ifPDFTeX\textlangle U+#1\textrangle{}\else\symbol{"#1}\fi}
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
    "▲": r"$\bigtriangleup$",
    "▼": r"$\bigtriangledown$",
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
_WIDTH = 120
"""The characters that fit across a page."""


def to_markdown(document: Document) -> str:
    facts = [f"{name}: {text}" for name, text in document.facts.items()]
    blocks = [f"# {_as_markdown(document.title)}", _markdown_list(facts)]
    if document.lacking:
        blocks += ["**This table is incomplete.**", _markdown_list(document.lacking)]
    if document.warnings:
        blocks += ["**Warnings**", _markdown_list(document.warnings)]
    blocks += map(_as_markdown, document.conclusions)
    for step in document.next_steps:
        blocks.append(_as_markdown(step.why))
        if step.command:
            blocks.append(f"    {printable(step.command)}")
    for table in document.tables:
        blocks.append(f"## {_as_markdown(table.title)}")
        if table.rows:
            blocks.append(_markdown_table(table))
        blocks.append(_as_markdown(table.caption))
    blocks.append(_markdown_list(document.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_list(sentences: list[str]) -> str:
    return "\n".join(f"- {_as_markdown(sentence)}" for sentence in sentences)


def _markdown_table(table: Table) -> str:
    alignments = [":--" if place in table.words else "--:" for place in range(len(table.header))]
    lines = [list(map(_as_markdown, table.header)), alignments]
    for row in table.rows:
        lines.append([_as_markdown(cell) if place in table.words else cell for place, cell in enumerate(row)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _as_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def to_latex(document: Document) -> str:
    blocks = [_PREAMBLE, rf"\section*{{{_as_latex(document.title)}}}"]
    blocks += [rf"\textbf{{Incomplete:}} {_as_latex(lack)}" for lack in document.lacking]
    blocks += [rf"\textbf{{Warning:}} {_as_latex(warning)}" for warning in document.warnings]
    blocks += map(_as_latex, document.conclusions)
    blocks += [rf"{{\small {_as_latex(note)}\par}}" for note in document.notes]
    parts = [part for table in document.tables for part in table.within(_WIDTH)]
    for number, table in enumerate(parts, 1):
        blocks.append(_latex_table(table))
        if number % _FLOATS_AT_ONCE == 0:
            blocks.append(r"\clearpage")
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _latex_table(table: Table) -> str:
    columns = "".join("l" if place in table.words else "r" for place in range(len(table.header)))
    header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in [table.header, *table.rows])
    caption = rf"\caption{{{_as_latex(f'{table.title}. {table.caption}'.strip())}}}"
    if len(rows) > _MOST_FLOATING_ROWS:
        opening = [rf"{{\small\begin{{longtable}}{{{columns}}}", rf"{caption} \\", r"\toprule"]
        opening += [header, r"\midrule\endhead"]
        return "\n".join([*opening, *rows, r"\bottomrule", r"\end{longtable}}"])
    opening = [r"\begin{table}[!htbp]", r"\centering\small", caption, rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    return "\n".join([*opening, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def _as_latex(text: str) -> str:
    return "".join(map(_latex_character, printable(text)))


def _latex_character(char: str) -> str:
    if char in _ESCAPES or char.isascii():
        return _ESCAPES.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return rf"\unicodechar{{{ord(char):04X}}}"
