"""Printing in Markdown, as docs/performance.md has it."""


def size_name(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 0 and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def print_row(label: str, cells: list[str]) -> None:
    print(f"| {label:<40}" + "".join(f" | {cell:>9}" for cell in cells) + " |")


def print_heading(title: str, columns: list[str]) -> None:
    print(f"\n{title}\n", flush=True)
    print_row("", columns)
    print_row("---", ["--:"] * len(columns))


def print_figures(title: str, columns: dict[str, dict[str, float]]) -> None:
    print_heading(title, list(columns))
    for name in next(iter(columns.values())):
        print_row(name, [number(figures[name]) for figures in columns.values()])


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 or value == int(value) else 2}f}"
