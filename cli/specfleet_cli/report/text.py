"""Lays a report out for a terminal or a pipe."""

import textwrap

from specfleet_cli.report.content import Content, Row

_WIDTH = 100
_INDENT = "  "


def render(content: Content) -> str:
    lines = [content.title, *_wrapped(content.summary)]
    rows = [row for section in content.sections for row in section.rows]
    if not rows:
        return "\n".join(lines)
    tables = [section for section in content.sections if section.rows]
    label_width = max(*(len(_label(row)) for row in rows), *(len(section.title) for section in tables))
    cell_width = max(len(cell) for cells in (content.columns, *(row.cells for row in rows)) for cell in cells)

    def line(label: str, cells: list[str]) -> str:
        return "  ".join([label.ljust(label_width), *(cell.rjust(cell_width) for cell in cells)])

    for section in content.sections:
        lines += ["", line(section.title, content.columns) if section.rows else section.title]
        lines += [line(_label(row), row.cells) for row in section.rows]
        lines += _wrapped(section.text, _INDENT)
    lines += ["", *(each for note in content.notes for each in _wrapped(note))]
    return "\n".join(lines)


def _label(row: Row) -> str:
    return _INDENT * (1 + row.is_part) + row.label


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
