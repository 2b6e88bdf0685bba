"""Listens to stock autotuning."""

from collections.abc import Callable
from typing import Any

from torch._inductor.select_algorithm import add_feedback_saver

from tilerank.core.configs import TILE_ARGUMENTS, Config


def on_timing(note: Callable[[Config, float], None]) -> None:
    """Calls `note` with each Triton config that Inductor times from now on, and its milliseconds."""

    def saver(timings: dict[Any, float], *_: Any) -> None:
        for caller, ms in timings.items():
            choice = getattr(caller, "annotations", {}).get("ktc")
            if choice and set(TILE_ARGUMENTS) <= (arguments := choice.params.to_kwargs()).keys():
                note(Config.from_arguments(arguments), ms)

    add_feedback_saver(saver)
