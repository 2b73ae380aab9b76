"""The cells and tables that the view's sections are made of."""

from rich.text import Text

from specfleet_cli.top.source import Resource

UNKNOWN = "-"


def plain(text: str, style: str = "") -> Text:
    """Makes text safe for one line of a terminal, with control characters escaped.

    Whoever can write a resource chooses some of the words that are shown.
    """
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split())), style)


def number(value: float | None, form: str) -> str:
    return UNKNOWN if value is None else form.format(value)


def name_titles(namespaces: bool) -> list[str]:
    return ["NAMESPACE", "NAME"] if namespaces else ["NAME"]


def names(resource: Resource, namespaces: bool) -> list[Text]:
    name = plain(resource.metadata.name)
    return [plain(resource.metadata.namespace), name] if namespaces else [name]


def table(titles: list[str], rows: list[list[Text]]) -> list[Text]:
    """One line for each row, however long, as grep and awk need. A rich Table would wrap or cut it."""
    rows = [[Text(title, "bold") for title in titles], *rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
    return [Text("  ").join(row) for row in rows]


def section(titles: list[str], rows: list[list[Text]]) -> list[Text]:
    """A table after a blank line, or nothing if it has no rows."""
    return [Text(), *table(titles, rows)] if rows else []
