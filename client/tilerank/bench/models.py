"""Builds the cases: real architectures at their real widths, with random weights and two layers."""

import functools
import runpy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilerank.bench.cases import Case
from tilerank.core.problem import Problem

LAYERS = 2


class Built(NamedTuple):
    """`run` takes the model, compiled or not, and does one step with it."""

    model: Any
    run: Callable[[Any], Any]


def build(case: Case, device: str) -> Built:
    torch.manual_seed(0)
    with torch.device(device):
        if case.problem:
            return _gemm(case.problem)
        if case.name in _BUILDERS:
            return _BUILDERS[case.name]()
    file, _, function = case.name.rpartition(":")
    model, inputs = runpy.run_path(file)[function]()
    return _inference(model, *(inputs if isinstance(inputs, tuple | list) else [inputs]))


def _inference(model: Any, *args: Any, **kwargs: Any) -> Built:
    return Built(model, torch.no_grad()(lambda ready: ready(*args, **kwargs)))


def _half(model: nn.Module) -> nn.Module:
    return model.to(torch.bfloat16).eval()


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _llama() -> nn.Module:
    """The sizes of Llama 3.2 1B."""
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return _half(LlamaModel(LlamaConfig(num_hidden_layers=LAYERS, **sizes)))


def _llama_prefill() -> Built:
    return _inference(_llama(), torch.randint(32_000, (1, 512)), use_cache=False)


def _llama_decode() -> Built:
    """One token for each of 16 sequences, after 255."""
    from transformers import DynamicCache

    model, past = _llama(), [(_random(16, 8, 255, 64), _random(16, 8, 255, 64)) for _ in range(LAYERS)]

    def step(tokens: Tensor) -> Any:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        return model(tokens, past_key_values=cache).last_hidden_state

    return _inference(step, torch.randint(32_000, (16, 1)))


def _bert(*, train: bool) -> Built:
    """BERT base. A training step is the forward and backward passes."""
    from transformers import BertConfig, BertModel

    model = _half(BertModel(BertConfig(num_hidden_layers=LAYERS), add_pooling_layer=False))
    tokens, target = torch.randint(30_000, (8, 128)), _random(8, 128, 768)
    if not train:
        return _inference(model, tokens)
    weights = list(model.get_submodule("encoder").parameters())
    model.get_submodule("embeddings").requires_grad_(False)

    def loss(tokens: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(tokens).last_hidden_state.float(), target.float())

    return Built(loss, lambda ready: torch.autograd.grad(ready(tokens), weights))


def _timm(name: str, **options: int) -> Built:
    import timm

    model = timm.create_model(name, **options)
    model.blocks = model.blocks[:LAYERS]
    return _inference(_half(model), _random(8, 3, 224, 224))


def _mlp(rows: int) -> Built:
    widths = (512, 1024, 1024, 512, 256, 64)
    layers = [layer for a, b in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(a, b), nn.GELU())]  # noqa: RUF007
    return _inference(_half(nn.Sequential(*layers[:-1])), _random(rows, widths[0]))


def _gpt2_tf32() -> Built:
    from transformers import GPT2Config, GPT2Model

    torch.set_float32_matmul_precision("high")  # With the newer switch, 2.11's max-autotune raises an error.
    return _inference(GPT2Model(GPT2Config(n_layer=LAYERS)).eval(), torch.randint(50_000, (2, 256)), use_cache=False)


def _whisper() -> Built:
    """The encoder of Whisper base."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(d_model=512, encoder_layers=LAYERS, encoder_attention_heads=8, encoder_ffn_dim=2048)
    config._attn_implementation = "sdpa"
    return _inference(_half(WhisperEncoder(config)), _random(1, 80, 3000))


def _gemm(problem: Problem) -> Built:
    from tilerank.collector.operands import Operands, random_buffers

    operands = Operands(problem, random_buffers(problem))
    return _inference(operands.compute, *operands.arguments)


_BUILDERS: dict[str, Callable[[], Built]] = {
    "llama-prefill": _llama_prefill,
    "llama-decode": _llama_decode,
    "bert": functools.partial(_bert, train=False),
    "vit": functools.partial(_timm, "vit_base_patch16_224", depth=LAYERS),
    "mlp-small": functools.partial(_mlp, 256),
    "mlp-large": functools.partial(_mlp, 4096),
    "gpt2-tf32": _gpt2_tf32,
    "bert-train": functools.partial(_bert, train=True),
    "whisper": _whisper,
    "mixer": functools.partial(_timm, "mixer_s16_224", num_classes=0),  # Its head starts as zeros.
}
