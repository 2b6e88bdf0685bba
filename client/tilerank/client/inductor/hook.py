"""The choices handler: lowers each GEMM that the model covers as one marked cuBLAS call."""

import operator
from dataclasses import dataclass
from typing import Any

from torch._inductor import config, utils
from torch._inductor.choices import InductorChoices

from tilerank.client.inductor import cutlass, gemm, quantised, templates
from tilerank.client.report import log, warn_once
from tilerank.client.session import Session
from tilerank.core.configs import Config
from tilerank.core.errors import TilerankError
from tilerank.core.problem import Problem

MARK = "tilerank"
_BUILT_IN_BACKENDS = {"ATEN", "TRITON", "CPP"}
_TIMED_BESIDE_OTHER_BACKENDS = 3


@dataclass(frozen=True)
class Offer:
    """What may be chosen for a GEMM. `configs` is None unless the user's own class has narrowed the space."""

    op: str
    allow_cublas: bool
    configs: tuple[Config, ...] | None = None


class Handler:
    """Stands in for `base`, the handler that Inductor would have used, and passes all else on to it."""

    def __init__(self, session: Session, base: Any) -> None:
        self.session, self.base = session, base
        self.swapping = True
        self.swapped = False
        self._last: tuple[Any, ...] = (None,)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "base"), name)

    def uuid(self) -> str:
        kind = type(self.base)
        theirs = self.base.uuid() if hasattr(self.base, "uuid") else f"{kind.__module__}.{kind.__qualname__}"
        return f"{self.session.identity} {theirs}"

    def get_template_configs(
        self, kernel_inputs: Any, templates: list[Any], op_name: str, kwarg_overrides: Any = None
    ) -> Any:
        choices = None
        try:
            choices = self._choices(kernel_inputs, templates, op_name, kwarg_overrides or {})
        except (TilerankError, gemm.Unsupported) as error:
            warn_once(f"keeping stock choices: {error}")
        except Exception as error:
            log.debug("the hook failed", exc_info=True)
            warn_once(f"keeping stock choices, after {type(error).__name__}: {error}")
        if choices is None:
            return self.base.get_template_configs(kernel_inputs, templates, op_name, kwarg_overrides)
        return choices

    def _choices(self, inputs: Any, offered: list[Any], op: str, overrides: Any) -> list[Any] | None:
        if "CUTLASS" in _backends():
            cutlass.listen()
        if "TRITON" not in _backends():  # The user's choice, or Inductor's own inside decompose_k.
            return None
        if op not in templates.CUBLAS_CHOICES:
            raise gemm.Unsupported(f"{op} is not ranked")
        # Under max-autotune, 2.13 asks three times for one addmm. The first answer stands for all.
        identity = (*inputs.nodes()[-2:], gemm.lowering_now())
        if op == "addmm" and all(map(operator.is_, identity, self._last)):
            return []
        if self._overrides("get_template_configs"):
            raise gemm.Unsupported(f"{type(self.base).__name__} builds its own choices")
        if op in quantised.OPS:
            return self._for_quantised(inputs, offered, op, overrides)
        problem = gemm.hinted_problem(inputs, op)
        if problem is None:
            return None
        self.session.check_covers(problem)
        if not utils.use_triton_template(inputs.output_layout(flexible=False), check_max_autotune=False):
            return None
        if _rivals_follow():
            return self._for_inductors_timer(inputs, offered, op, problem)

        offer = Offer(op, utils.use_aten_gemm_kernels())
        if self._narrows():
            configs, cublas = templates.left_by(self.base, inputs, op)
            offer = Offer(op, offer.allow_cublas and cublas, configs)
        if not offer.allow_cublas and not (gemm.is_static(inputs) and offer.configs != ()):
            return None
        self._last = identity
        return [_marked(inputs, offer, overrides)]

    def _for_quantised(self, inputs: Any, offered: list[Any], op: str, overrides: Any) -> list[Any] | None:
        """Inductor does not offer its plain template for scales by block."""
        cublas = templates.CUBLAS_CHOICES[op]
        if cublas not in offered or templates.plain_template(op) not in offered or _rivals_follow() or self._narrows():
            return None
        described = quantised.with_keywords(inputs.nodes(), inputs.out_dtype(), overrides.get(cublas.uid, {}))
        if (problem := gemm.hinted_problem(described, op)) is None:
            return None
        self.session.check_covers(problem)
        return [_marked(inputs, Offer(op, allow_cublas=True), overrides)]

    def _for_inductors_timer(self, inputs: Any, offered: list[Any], op: str, problem: Problem) -> list[Any] | None:
        """Narrows only the plain Triton template. Every other choice is kept."""
        others = [template for template in offered if template is not templates.plain_template(op)]
        if len(others) == len(offered) or not gemm.is_static(inputs):
            return None
        top_k = self.session.settings.top_k or _TIMED_BESIDE_OTHER_BACKENDS
        ranking = self.session.rank([problem], top_k, None, wide=False).get(problem)
        layout = inputs.output_layout(flexible=False)
        ranked = [
            templates.triton(inputs, op, config, layout) for config, _ in (ranking.choices if ranking else ()) if config
        ]
        return [*self.base.get_template_configs(inputs, others, op), *ranked] if ranked else None

    def _narrows(self) -> bool:
        return self._overrides("_finalize_template_configs") or self._overrides("get_ktc")

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.base), method) is not getattr(InductorChoices, method)


def _marked(inputs: Any, offer: Offer, overrides: Any) -> Any:
    caller = templates.cublas(inputs, offer.op, overrides)
    caller.annotations["ktc"].annotations[MARK] = offer
    return caller


def _backends() -> set[str]:
    return {name.strip() for name in config.max_autotune_gemm_backends.upper().split(",")}


def _rivals_follow() -> bool:
    """Whether Inductor adds choices after this hook, or needs several to work with, and so does the timing."""
    extras = _backends() - _BUILT_IN_BACKENDS or config.multi_kernel_hints or config.distributed_max_autotune_gemm
    return bool(config.external_matmul or ((config.max_autotune or config.max_autotune_gemm) and extras))
