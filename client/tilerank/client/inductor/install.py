"""Puts the plugin into one compile or into all of them, and into their cache keys."""

import contextlib
import contextvars
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._inductor import compile_fx, config, custom_graph_pass
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import FxGraphCache
from torch._inductor.virtualized import V

from tilerank.client.inductor import schedule
from tilerank.client.inductor.hook import Handler
from tilerank.client.report import log, warn_once
from tilerank.client.session import Session
from tilerank.client.settings import Settings
from tilerank.core.errors import TilerankError

_FACTORY, _PASS = "inductor_choices_class", "_post_fusion_custom_pass"
_stock_compile_fx = compile_fx.compile_fx
_compiling = contextvars.ContextVar("tilerank_compiling", default=False)
# 2.13 skips its caches for a scheduler pass that is not of this class. 2.11 does not have it.
_SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", object)


class Factory:
    """For `inductor_choices_class`. 2.11 pickles it into cache keys, and 2.13 asks its handler for a `uuid`."""

    def __init__(self, session: Session, earlier: Any, base: Any = None) -> None:
        self.session, self.earlier = session, earlier
        self.handler = Handler(session, base or (earlier or InductorChoices)())

    def __call__(self) -> Handler:
        return self.handler

    def __deepcopy__(self, _memo: object) -> "Factory":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.session.settings
        return _rebuilt, (self.handler.uuid(), settings.top_k, settings.wide, self.earlier)


def _rebuilt(_uuid: str, top_k: int | None, wide: bool, earlier: Any) -> Factory:
    return Factory(Session(Settings.of(top_k=top_k, wide=wide)), earlier)


class Pass(_SchedulerPass):  # type: ignore[misc]
    """Runs after fusion, and before a pass of the user's own."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, nodes: list[Any]) -> list[Any]:
        handler: Any = V.choices
        if isinstance(handler, Handler) and handler.swapping:
            nodes = schedule.choose_kernels(handler, nodes)
        return self.earlier(nodes) if self.earlier else nodes

    def uuid(self) -> object:
        return "tilerank", self.earlier.uuid() if hasattr(self.earlier, "uuid") else repr(self.earlier)


def _plugin(settings: Settings, patches: dict[str, Any]) -> tuple[Handler, dict[str, Any]]:
    """The handler, and the two settings that the plugin changes. What held them before is carried along."""
    factory, earlier_pass = (patches.get(name, getattr(config, name)) for name in (_FACTORY, _PASS))
    current: Any = V.choices
    base = current.base if isinstance(current, Handler) else current
    factory = factory.earlier if isinstance(factory, Factory) else factory
    by_hand = type(base) is not InductorChoices and _FACTORY not in patches and not factory
    ours = Factory(Session(settings), factory, base if by_hand else None)
    return ours.handler, {_FACTORY: ours, _PASS: earlier_pass if isinstance(earlier_pass, Pass) else Pass(earlier_pass)}


def compile_with(settings: Settings, *args: Any, **kwargs: Any) -> Any:
    """Inductor's `compile_fx`, with the plugin."""
    if _compiling.get():
        return _stock_compile_fx(*args, **kwargs)
    call = inspect.signature(_stock_compile_fx).bind(*args, **kwargs)
    call.apply_defaults()
    patches = call.arguments["config_patches"] or {}
    handler, ours = _plugin(settings, patches)
    with contextlib.ExitStack() as stack:
        stack.callback(_compiling.reset, _compiling.set(True))
        try:
            handler.uuid()
        except TilerankError as error:
            warn_once(f"off, since {error}")
        else:
            call.arguments["config_patches"] = patches | ours
            call.arguments["inner_compile"] = _guarded(handler, call.arguments["inner_compile"])
        return _stock_compile_fx(*call.args, **call.kwargs)


def _guarded(handler: Handler, inner_compile: Callable[..., Any]) -> Callable[..., Any]:
    """Runs for each graph, and so also for a backward graph that another thread compiles later."""

    @functools.wraps(inner_compile)
    def guarded(module: Any, *args: Any, **kwargs: Any) -> Any:
        spare = copy.deepcopy(module.graph)  # Inductor's passes change the graph in place.
        handler.swapping, handler.swapped = True, False
        with V.set_choices_handler(handler), _not_cached_if_strayed(handler.session):
            try:
                return inner_compile(module, *args, **kwargs)
            except Exception as error:
                if not handler.swapped:
                    raise
                log.debug("compile failed with tilerank's kernels", exc_info=True)
                warn_once(f"compiling a graph again with cuBLAS, after {type(error).__name__}: {error!s:.200}")
            module.graph, handler.swapping = spare, False
            return inner_compile(module, *args, **kwargs)

    return guarded


@contextlib.contextmanager
def _not_cached_if_strayed(session: Session) -> Iterator[None]:
    """The key is fixed before ranking. If the server's model then changes or goes, the picks are not the key's."""
    save = FxGraphCache._save_graph
    with mock.patch.object(FxGraphCache, "_save_graph", lambda *a, **k: None if session.strayed else save(*a, **k)):
        yield


@contextlib.contextmanager
def everywhere(settings: Settings) -> Iterator[None]:
    """`compile_fx` is replaced because a thread keeps its first handler, and in 2.13 has settings of its own."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(compile_fx, "compile_fx", functools.partial(compile_with, settings)))
        # This thread also gets the plugin directly, for callers of Inductor's lower layers.
        with contextlib.suppress(TilerankError):
            Session.check(settings)
            handler, ours = _plugin(settings, {})
            stack.enter_context(config.patch(ours))
            stack.enter_context(V.set_choices_handler(handler))
        yield


def reset_cuda_graphs() -> None:
    """What `torch.compiler.reset()` does for the stock back end."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
