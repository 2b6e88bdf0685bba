"""The `torch.backends` entry point, which torch calls at the end of its own import."""

import os


def is_on(text: str) -> bool:
    return text.strip().lower() in ("1", "true", "yes", "on")


def autoload() -> None:
    """With `TILERANK=1`, turns the plugin on as soon as a program reaches for Inductor."""
    if is_on(os.environ.get("TILERANK", "")):
        import wrapt

        wrapt.register_post_import_hook(_enable, "torch._inductor.compile_fx")


def _enable(_module: object) -> None:
    import importlib

    # By name: the plugin imports this module.
    importlib.import_module("tilerank.client.plugin").enable_from_environment()
