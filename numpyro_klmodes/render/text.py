"""Results as plain text that fits one screen."""

import textwrap
from typing import Any

import pandas as pd

from ..results.verdicts import Finding
from .summary import Block, blocks

_WIDTH = 100
_LABEL_WIDTH = 30


def number(value: float) -> str:
    if 1e2 <= abs(value) < 1e7:
        return f"{value:.2f}" if abs(value) < 1e4 else f"{value:.0f}"
    return f"{value:#.3g}" if value else "0"


def shortened(label: Any, width: int = _LABEL_WIDTH) -> str:
    """Cut in the middle, since the index at the end tells rows apart."""
    text = " ".join(str(label).split())
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-width // 2 :]}"


def _lay_out(block: Block) -> str:
    if isinstance(block, Finding):
        return textwrap.fill(f"- {block}", _WIDTH, subsequent_indent="  ", max_lines=4)
    if isinstance(block, pd.DataFrame):
        table = block.rename(index=shortened, columns=lambda column: shortened(column, 20))
        table = table.rename_axis(index=None, columns=block.index.name or None)
        return table.to_string(float_format=number, na_rep="-")
    return "\n".join(textwrap.fill(line, _WIDTH) for line in block.splitlines())


def as_text(result: Any) -> str:
    text, previous = "", None
    for block in blocks(result):
        apart = isinstance(block, pd.DataFrame) or isinstance(previous, pd.DataFrame)
        text += ("\n\n" if apart else "\n") + _lay_out(block)
        previous = block
    return text.lstrip("\n")
