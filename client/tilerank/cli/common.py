"""Argument types and output that several commands share."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def number(kind: Callable[[str], Any], least: float, most: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {noun} from {least:,} to {most:,}, not {text!r}")

    return parse


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def progress(items: Iterable[Any], label: str, unit: str) -> Iterable[Any]:
    """Shown only on a terminal, and only once the work has taken a while."""
    from tqdm import tqdm

    return tqdm(items, desc=label, unit=unit, disable=None, delay=1, leave=False)
