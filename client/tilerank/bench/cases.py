"""What `tilerank compare` can run: a model of the suite, a user's model, or one GEMM."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilerank.core import sheets
from tilerank.core.errors import InvalidInput
from tilerank.core.problem import Problem

SUITE = ("llama-prefill", "llama-decode", "bert", "vit", "mlp-small", "mlp-large", "gpt2-tf32", "bert-train")
# No choice in tilerank was made by looking at these.
EXTRA = ("whisper", "mixer")
_HUGGING_FACE_SHAPES = Path(__file__).with_name("huggingface.csv")


class Case(NamedTuple):
    name: str
    problem: Problem | None = None


def select(names: Sequence[str], shapes: str | None) -> list[Case]:
    for name in names:
        file, _, function = name.rpartition(":")
        if name not in SUITE + EXTRA and not (Path(file).is_file() and function.isidentifier()):
            raise InvalidInput(f"{name!r} is neither one of {', '.join(SUITE + EXTRA)}, nor an existing FILE.py:NAME")
    problems = sheets.read_problems(_HUGGING_FACE_SHAPES if shapes == "huggingface" else Path(shapes)) if shapes else []
    cases = [*map(Case, names or (() if shapes else SUITE)), *(Case(str(problem), problem) for problem in problems)]
    return list(dict.fromkeys(cases))
