"""Set a model up for padding-free training, and check that this gives the same results as transformers.

Padding-free training is the "fast path": a micro-batch is one row of packed documents. The check runs on a
"twin", which is a tiny model of the same architecture. A model that fails takes the "plain path", one
document at a time through its own loss.
"""

import copy
import json
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedConfig, PreTrainedModel

from surefit import decoding, forward, speedups
from surefit.architectures import compat, pretrained, routers, twins
from surefit.architectures.parts import blocks_of, decoder_of, fused_experts, is_seq2seq, recurrent_layers
from surefit.architectures.twins import TRAINED_LENGTH, VOCABULARY
from surefit.base.errors import Skip, first_line
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.kernels import attention, recurrent
from surefit.kernels.loss import LogitTransform

# The lengths of the two test documents. Both are longer than a twin's attention windows.
LENGTHS = (TRAINED_LENGTH - 1, TRAINED_LENGTH + 3)
SHARED = 5  # tokens that both documents start with, when prefix sharing is tested
PROMPT = 2  # tokens at the start of each document that have no label
# Rounding gives a relative error of about 1e-5. A leak between documents, or a window that is off by one,
# gives about 1.
TOLERANCE = 1e-3
Gradients = dict[str, torch.Tensor]


class Verdict(NamedTuple):
    reason: str | None = None  # why the model takes the plain path, if it does
    flaw: str | None = None  # why it cannot learn to predict the next token on any path
    scale: float = 1.0  # by which the model multiplies its logits
    cap: float | None = None  # the soft cap on its logits
    has_twin: bool = True
    can_share: bool = False  # whether documents may share a prefix, and the sampler may use its own KV cache


def prepare(model: PreTrainedModel, verdict: Verdict, kernel: str) -> None:
    """Make the changes that a row of several documents needs. Speed-ups are for the script to choose."""
    compat.set_attention(model, kernel)
    recurrent.separate_documents(model)
    for experts in fused_experts(decoder_of(model)):
        experts.forward = partial(_autocast_experts, experts)
    model.logit_transform = LogitTransform(verdict.scale, verdict.cap)
    model.can_share = verdict.can_share


def _autocast_experts(experts: Any, hidden: torch.Tensor, *arguments: Any, **kwargs: Any) -> torch.Tensor:
    """Autocast skips grouped matrix multiplications, so experts would run in float32 despite --bf16."""
    if not torch.is_autocast_enabled(hidden.device.type):
        return type(experts).forward(experts, hidden, *arguments, **kwargs)
    dtype = torch.get_autocast_dtype(hidden.device.type)
    rounded = copy.copy(experts)
    rounded._parameters = {name: p if p is None else p.to(dtype) for name, p in experts._parameters.items()}
    return type(experts).forward(rounded, hidden.to(dtype), *arguments, **kwargs).to(hidden.dtype)


def architecture_key(config: PreTrainedConfig) -> str:
    """The settings of a config that a verdict depends on, as text that can be compared."""

    def kept(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        names = (name for name in settings if not str(name).startswith("_"))
        unimportant = ("dtype", "architectures", "transformers_version", "quantization_config")
        return {str(name): kept(settings[name]) for name in names if name not in unimportant}

    return json.dumps(kept(pretrained.for_training(config, 0.0).to_dict()), sort_keys=True, default=str)


def judge(skeleton: PreTrainedModel) -> Verdict:
    """Compare packed documents on the fast path with each document alone in the model's own forward.

    Everything is seeded and runs on the CPU in float32, so the verdict is always the same.
    """
    if is_seq2seq(skeleton.config):
        return Verdict("it is an encoder-decoder", has_twin=False)
    try:
        twin = twins.miniature(skeleton)
    except Skip as no_twin:
        return Verdict(str(no_twin), has_twin=False)
    with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        try:
            expected = _each_alone(twin)
        except Exception as error:  # here and below, each architecture fails in its own way
            return Verdict("it has no loss", f"its own loss or gradient fails: {first_line(error)}")
        try:
            difference = first_difference(packed(prepared(twin)), expected)
            if not difference:
                # Measured on the real model, since the scale may depend on the hidden size.
                scale, cap = measure_logit_transform(skeleton)
                return Verdict(scale=scale, cap=cap, can_share=_decodes_rightly(twin))
            reason = f"on a tiny twin, packing documents changes {difference}"
        except NotImplementedError as error:
            reason = first_line(error)
        except Exception as error:
            reason = f"a tiny twin fails on packed documents ({first_line(error)})"
        return Verdict(reason, _flaw(twins.miniature(skeleton)))


def prepared(twin: PreTrainedModel) -> PreTrainedModel:
    scale, cap = measure_logit_transform(twin)
    prepare(twin, Verdict(scale=scale, cap=cap), attention.LOOP)
    speedups.fuse_gelu(twin)
    speedups.fuse_norms(twin)
    speedups.share_inputs(twin)
    speedups.recompute_gates(twin)
    return twin


@torch.no_grad()
def _decodes_rightly(twin: PreTrainedModel) -> bool:
    """Whether prompts with a shared prefix, and then one token more, give the logits of a plain call."""
    if recurrent_layers(blocks_of(twin)):
        return False
    first, second = (ids.tolist() for ids, _ in sample().documents())
    rows = [first, first[:SHARED] + second[SHARED:]]
    twin.can_share = True
    try:
        expected = torch.stack([twin(torch.tensor([row]), use_cache=False).logits[0, -1] for row in rows])
        with closing(decoding.OwnCache(twin, [row[:-1] for row in rows], samples=1, room=2)) as decoder:
            decoder.read(torch.tensor([row[-1:] for row in rows]))
            return bool((decoder.logits - expected).norm() <= TOLERANCE * expected.norm())
    except Exception:  # each architecture fails in its own way
        return False


def sample() -> MicroBatch:
    random = np.random.RandomState(0)
    documents = [random.randint(3, VOCABULARY // 2, length) for length in LENGTHS]
    return MicroBatch.of([(ids, np.where(np.arange(len(ids)) < PROMPT, IGNORED, ids)) for ids in documents])


def packed(twin: PreTrainedModel, device: torch.device | str = "cpu") -> tuple[float, Gradients]:
    batch = forward.to_device(sample(), torch.device(device))
    loss = forward.summed_loss(twin, batch) / batch.step_targets
    loss.backward()
    return float(loss.detach() + sum(batch.side_losses.values())), gradients_of(twin.named_parameters())


def _each_alone(twin: PreTrainedModel) -> tuple[float, Gradients]:
    batch = sample()
    losses = []
    for document in batch.documents():
        ids, labels = (torch.from_numpy(each)[None] for each in document)
        losses.append(twin(input_ids=ids, labels=labels, use_cache=False).loss * (ids.numel() - PROMPT))
    loss = torch.stack(losses).sum() / batch.step_targets
    loss.backward()
    gradients = gradients_of(twin.named_parameters())
    twin.zero_grad()
    return loss.item(), gradients


def gradients_of(parameters: Iterable[tuple[str, torch.Tensor]]) -> Gradients:
    return {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}


def first_difference(actual: tuple[float, Gradients], expected: tuple[float, Gradients]) -> str | None:
    loss, gradients = actual
    right_loss, right_gradients = expected
    if not abs(loss - right_loss) <= TOLERANCE / 10 * right_loss:
        return f"the loss from {right_loss:.4f} to {loss:.4f}"
    norms = {name: float(gradient.norm()) for name, gradient in right_gradients.items()}
    floor = float(np.mean(list(norms.values()))) / 100  # some gradients are nothing but rounding error
    for name in reversed(right_gradients):
        error = float((gradients.get(name, 0) - right_gradients[name]).norm()) / max(norms[name], floor)
        if not error <= TOLERANCE:
            return f"the gradient of {name} by {error:.1%}"
    return None


@torch.no_grad()
def _flaw(twin: PreTrainedModel) -> str | None:
    """Why this architecture cannot learn to predict the next token, or None if it can."""
    ids = torch.from_numpy(sample().documents()[0][0])[None]
    output = twin(input_ids=ids, labels=ids, use_cache=False)
    logits = output.logits[0]
    other_ending = torch.cat([ids[:, :-1], ids[:, -1:] + 1], 1)
    moved = (twin(input_ids=other_ending, use_cache=False).logits[0] - logits).norm(dim=-1)
    if moved[:-1].max() > TOLERANCE * moved[-1]:
        return "its tokens see those that come after them"
    loss = output.loss - (routers.loss_in(output, twin.config) or 0)
    current_token_loss = F.cross_entropy(logits, ids[0])
    next_token_loss = F.cross_entropy(logits[:-1], ids[0, 1:])
    if abs(loss - current_token_loss) < abs(loss - next_token_loss) / 100:
        return "its own loss is that of the current token, not of the next"
    return None


class _Decoded:
    """Stands in for a decoder's output: hidden states, and nothing else."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@torch.no_grad()
def measure_logit_transform(model: PreTrainedModel) -> LogitTransform:
    """Measure the scale and the soft cap that the model applies to its logits. No weights are needed.

    Stubs replace the decoder and the head. A small number then shows the scale, and a huge one the cap.
    """
    small, huge = 2.0**-20, 2.0**40
    hidden = torch.tensor([[[small, huge]]], dtype=torch.float64)
    decoders = {model.base_model, decoder_of(model)} - {model}
    head = model.get_output_embeddings()
    for decoder in decoders:
        decoder.forward = lambda *_, **__: _Decoded(hidden)
    head.forward = lambda hidden: hidden
    try:
        low, high = model(input_ids=torch.ones(1, 1, dtype=torch.long), use_cache=False).logits[0, 0].tolist()
    except Exception:
        raise NotImplementedError("its logits take more than a head, a scale and a cap") from None
    finally:
        for module in (*decoders, head):
            del module.forward
    scale = float(np.float32(low / small))
    return LogitTransform(scale, high if high < scale * huge / 2 else None)
