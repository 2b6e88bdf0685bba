"""The original design's CSV of every choice's time, separator rows and all."""

import re
from pathlib import Path

import pandas as pd

from tilerank.core import sheets
from tilerank.core.configs import COLUMNS
from tilerank.core.errors import InvalidInput

_TIME = "do_bench_time"
_NUMBERS = ("m", "n", "k", *COLUMNS[:5])
_SEPARATOR = re.compile(r"[-=]+|(old|new) configs:?|op|(torch\.ops\.)?(aten\.)?(add)?mm(\.default)?", re.IGNORECASE)


def read(path: Path) -> pd.DataFrame:
    """The dtype and op come from the file's name, and the layout is `nn`, unless columns give them."""
    dtype = re.search(r"bfloat16|float16|float32|bf16|fp16|tf32|fp32", path.name.lower())
    defaults = {
        "op": "addmm" if "addmm" in path.name.lower() else "mm",
        "layout": "nn",
        "epilogue": "none",
        "dtype": dtype and dtype[0],
    }
    rows = []
    for where, row in sheets.read(path, (*_NUMBERS, _TIME)):
        if _TIME not in row and any(map(_SEPARATOR.fullmatch, row.values())):
            continue
        try:
            words = {name: row.get(name, value) for name, value in defaults.items()}
            if not words["dtype"]:
                raise InvalidInput("neither the file's name nor a dtype column gives the dtype, such as bfloat16")
            numbers = {
                name: sheets.whole(name, {"group_m": "8", **row}.get(name, "")) for name in (*_NUMBERS, "group_m")
            }
            rows.append({**words, **numbers, "ms": _milliseconds(row.get(_TIME, "")), "cublas_ms": float("nan")})
        except InvalidInput as error:
            raise InvalidInput(f"{where}: {error}") from None
    return pd.DataFrame(rows, columns=[*defaults, *_NUMBERS, "group_m", "ms", "cublas_ms"])


def _milliseconds(text: str) -> float:
    if not re.fullmatch(r"inf|\+?[0-9]*[.,]?[0-9]+(e[-+]?[0-9]+)?", text.lower()) or not float(text.replace(",", ".")):
        raise InvalidInput(f"{_TIME} must be milliseconds above zero, not {text!r:.40}")
    return float(text.replace(",", "."))
