"""Generate tokens for many prompts: the one sampler behind answers, scores and samples.

transformers prepares the logits processors. The loop is ours, because transformers' own reads a prompt again
for each sample, carries finished rows to the end, and draws all rows from one random stream.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
)

from surefit import forward
from surefit.architectures import families, pretrained
from surefit.architectures.parts import unwrapped
from surefit.base import machine
from surefit.base.errors import UserError
from surefit.decoding import LibraryCache, OwnCache
from surefit.kernels import loss, rounding

Ids = Sequence[int]
MOST_ON_A_GPU, MOST_ON_A_CPU = 1024, 128  # sequences in a batch; more would be no faster
IDLE_SHARE = 0.1  # of a batch's rows may have finished before they are dropped, which copies the cache


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with its stop token
    stopped: bool = False  # by itself, and not at the length limit
    logp: float = 0.0  # of `forced` tokens only


def generate(
    model: PreTrainedModel, prompts: Sequence[Ids], n: int = 1, seed: int = 0, **settings: Any
) -> list[list[Completion]]:
    """`n` completions for each prompt. `settings` are those of `as_finished`."""
    finished = dict(as_finished(model, prompts, n, seed, **settings))
    return [finished[index] for index in range(len(prompts))]


def as_finished(
    model: PreTrainedModel,
    prompts: Sequence[Ids],
    n: int = 1,
    seed: int = 0,
    *,
    stops: Ids = (),
    rows: Sequence[int] | None = None,
    batch_size: int | None = None,
    forced: Sequence[Ids] = (),
    decoder_prompt: Ids = (),
    on_token: Callable[[Tensor], None] | None = None,
    max_new_tokens: int = 256,
    **decoding: Any,
) -> Iterator[tuple[int, list[Completion]]]:
    """Each prompt's index and completions, the longest prompts first, so that a lack of memory shows at once.

    A sample depends only on the seed, its prompt's number in `rows`, and its index among the `n`.
    `decoding` has transformers' names, and is greedy by default, whatever the model's generation config says.
    With `forced`, each prompt gets these continuations, and their log-probabilities.
    For an encoder-decoder, the prompts are the sources, and every answer follows `decoder_prompt`.
    """
    core, beams = unwrapped(model), decoding.get("num_beams", 1)
    limit = pretrained.position_limit(core.config) or math.inf
    longest = limit if decoder_prompt else limit - 1  # a decoder's prompt must leave room for a token
    if max(map(len, prompts), default=0) > longest:
        raise UserError(f"a prompt fills all the model's {limit} positions", "shorten it")
    n = len(forced) or n
    max_new_tokens = max(map(len, forced), default=max_new_tokens)
    # Without position ids, padding would shift a prompt. A cache of the model's own kind has no known rows.
    can_pad = bool(decoder_prompt) or "position_ids" in inspect.signature(core.forward).parameters
    # transformers decides by this private method whether a model takes its usual cache.
    is_alone = not core._supports_default_dynamic_cache() or _learns_a_prompt(model)
    is_alone = is_alone or (beams > 1 and (n > 1 or decoding.get("do_sample", False)))

    def shape(index: int) -> tuple[int, int]:
        """What the prompts of a batch must share: their room for new tokens, and perhaps their length."""
        length = len(decoder_prompt or prompts[index])
        return int(min(max_new_tokens, limit - length)), 0 if can_pad else length

    def complete(batch: list[int], samples: Sequence[int]) -> list[Completion]:
        seeds = [(seed, rows[index] if rows else index, sample) for index in batch for sample in samples]
        given = [forced[sample] for _, _, sample in seeds] if forced else []
        config = _config(decoding, stops, shape(batch[0])[0])
        own = [prompts[index] for index in batch]
        loop = partial(_decode, prompts=own, seeds=seeds, forced=given, on_token=on_token)
        with rounding.rounded_once(core) if copies else nullcontext():
            return _complete(model, _padded(own, decoder_prompt, core.device), config, loop, seeds[0])

    # Autocast would round each float32 weight again for each token. Copies give the same numbers.
    free, copies = _free_bytes(core.device), rounding.bytes_of_copies(core)
    if copies > free / 2:
        copies = 0

    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while waiting:
        first = waiting[0]
        fitting = _sequences_that_fit(core, len(prompts[first]), shape(first)[0], free - copies) // (
            n * beams
        )
        size = 1 if is_alone else batch_size or max(1, fitting)
        batch = [index for index in waiting[:size] if shape(index) == shape(first)]
        try:
            groups = [[sample] for sample in range(n)] if is_alone else [list(range(n))]
            completions = [each for samples in groups for each in complete(batch, samples)]
        except torch.OutOfMemoryError:  # the estimate does not know every kind of layer
            if len(batch) == 1:
                raise
            batch_size = len(batch) // 2
            continue
        del waiting[: len(batch)]
        yield from ((index, completions[at * n : (at + 1) * n]) for at, index in enumerate(batch))


def _learns_a_prompt(model: Any) -> bool:
    """Whether it is under a peft adapter that puts tokens of its own before the prompt."""
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def _config(decoding: dict[str, Any], stops: Ids, room: int) -> GenerationConfig:
    # transformers would cut sampling to the 50 likeliest tokens unasked.
    defaults = {"top_k": 0} if decoding.get("do_sample") else {}
    ending = {"eos_token_id": list(stops) or None, "pad_token_id": 0, "max_new_tokens": room}
    return GenerationConfig(**defaults | decoding | ending, use_cache=True)


def bytes_of_a_sequence(config: PreTrainedConfig, width: int, room: int, itemsize: int) -> int:
    """Its cache, and what reading a prompt of `width` tokens needs for a moment. 0 if that is not known."""
    config = families.layer_configs(config.get_text_config())[-1]
    if not hasattr(config, "num_attention_heads"):
        return 0
    keys = config.num_hidden_layers * families.key_value_heads(config) * families.head_size(config)
    cache = 2 * keys * (width + room) * itemsize
    of_a_token = 8 * config.hidden_size + 3 * families.mlp_size(config) + config.num_attention_heads * width
    in_a_layer, logits = 4 * width * of_a_token, 4 * 8 * config.vocab_size  # sampling copies the logits
    return cache + in_a_layer + logits


def _free_bytes(device: torch.device) -> float:
    """The memory that sampling may take."""
    if device.type != "cuda":  # other programs need the host's memory too
        return min(psutil.virtual_memory().available, machine.host_memory()) / 4
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 0.8 * (torch.cuda.mem_get_info(device)[0] + unused)


def _sequences_that_fit(model: PreTrainedModel, width: int, room: int, free: float) -> int:
    size = bytes_of_a_sequence(model.config, width, room, model.dtype.itemsize)
    most = MOST_ON_A_GPU if model.device.type == "cuda" else MOST_ON_A_CPU
    return min(most, int(free / size)) if size else 8


def _padded(prompts: list[Ids], decoder_prompt: Ids, device: torch.device) -> dict[str, Any]:
    # A decoder's prompts are padded on the left, so that answers follow them directly; and with their own
    # first token, because a repetition penalty would count a stop token used as padding against stopping.
    # An encoder's are padded on the right, because it counts positions from the left.
    width = max(map(len, prompts))
    gaps = [(0, width - len(prompt)) if decoder_prompt else (width - len(prompt), 0) for prompt in prompts]
    rows: dict[str, list] = {
        "input_ids": [np.pad(prompt, gap, "edge") for prompt, gap in zip(prompts, gaps, strict=True)],
        "attention_mask": [np.pad([1] * (width - sum(gap)), gap) for gap in gaps],
    }
    if decoder_prompt:
        rows["decoder_input_ids"] = [decoder_prompt] * len(prompts)
    return {name: torch.tensor(np.array(own), device=device, dtype=torch.long) for name, own in rows.items()}


def _complete(
    model: PreTrainedModel,
    inputs: dict[str, Any],
    config: GenerationConfig,
    loop: Callable[..., list[Completion]],
    seed: tuple[int, int, int],
) -> list[Completion]:
    """One batch, through our `loop`. A beam search is left to transformers, and `seed` is for that."""
    core, read = unwrapped(model), inputs.get("decoder_input_ids", inputs["input_ids"])
    if "decoder_input_ids" in inputs:
        config.decoder_start_token_id = int(read[0, 0])
    if getattr(core.config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False  # the router's loss fails on a cache, and is of no use here
    is_search = (config.num_beams or 1) > 1
    if not is_search:
        inputs["custom_generate"] = lambda model, input_ids, **others: loop(model, input_ids, **others)
    own, core.generation_config = core.generation_config, config
    devices = [core.device] if core.device.type == "cuda" else []
    has_our_cache = forward.can_share(core) and not is_search
    try:
        with torch.random.fork_rng(devices), nullcontext() if has_our_cache else _own_forward(core):
            torch.manual_seed(np.random.SeedSequence(seed).generate_state(1)[0])
            outputs = model.generate(**inputs)
    finally:
        core.generation_config = own
    if not is_search:
        return outputs
    answers, stops = outputs[:, read.shape[1] :].tolist(), config.eos_token_id or ()
    ends = [next((at + 1 for at, token in enumerate(new) if token in stops), None) for new in answers]
    return [Completion(new[:end], end is not None) for new, end in zip(answers, ends, strict=True)]


@contextmanager
def _own_forward(model: PreTrainedModel) -> Iterator[None]:
    """For a model that transformers runs with its own cache, whose shape changes with each token."""
    head, device = model.get_output_embeddings(), model.device.type
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # In 16 bits, the fast path's losses centre the head. A plain one would sample from another model.
        if torch.is_autocast_enabled(device) and forward.is_fast(model) and loss.is_plain(head):
            with torch.no_grad():
                centred = loss.projection(head, torch.get_autocast_dtype(device))
            stack.enter_context(patch.object(head, "forward", centred))
        yield


def _decode(
    model: PreTrainedModel,
    ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: Any,
    generation_config: GenerationConfig,
    prompts: list[Ids],
    seeds: list[tuple[int, int, int]],
    forced: list[Ids],
    on_token: Callable[[Tensor], None] | None,
    **inputs: Any,
) -> list[Completion]:
    stops, room = generation_config.eos_token_id or (), generation_config.max_new_tokens
    completions, streams = [Completion() for _ in seeds], list(map(np.random.default_rng, seeds))
    live = list(range(len(seeds)))  # the completion of each row of the batch
    for at, processor in enumerate(logits_processor):
        if isinstance(processor, RepetitionPenaltyLogitsProcessor):  # it is tied to the first batch
            logits_processor[at] = RepetitionPenaltyLogitsProcessor(processor.penalty)

    samples = len(seeds) // len(prompts)
    decoder: OwnCache | LibraryCache
    if forward.can_share(model):
        decoder = OwnCache(model, prompts, samples, room)
    else:
        decoder = LibraryCache(model, ids, samples, inputs)
    ids = ids.repeat_interleave(samples, 0)

    with closing(decoder):
        for step in range(room):
            if step:
                decoder.read(ids)
            # Each branch waits for the device once, in its `tolist`.
            if forced:
                chosen = [forced[each][min(step, len(forced[each]) - 1)] for each in live]
                tokens = forward.without_waiting(torch.tensor(chosen), ids.device)
                logps = decoder.logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0].tolist()
            elif generation_config.do_sample:
                tokens = _draw(logits_processor(ids, decoder.logits), [streams[each] for each in live])
                chosen = tokens.tolist()
            else:
                tokens = logits_processor(ids, decoder.logits).argmax(-1)
                chosen = tokens.tolist()
            ids = torch.cat([ids, tokens[:, None]], 1)
            if on_token:
                on_token(tokens)

            for row, each in enumerate(live):
                completion = completions[each]
                if completion.stopped:
                    continue
                completion.ids.append(chosen[row])
                if forced:
                    completion.logp += logps[row]
                    completion.stopped = step + 1 == len(forced[each])
                else:
                    completion.stopped = chosen[row] in stops
            going_on = [row for row, each in enumerate(live) if not completions[each].stopped]
            if not going_on:
                break
            if len(going_on) <= (1 - IDLE_SHARE) * len(live):
                kept = forward.without_waiting(torch.tensor(going_on), ids.device)
                if decoder.keep(kept):
                    ids, live = ids[kept], [live[row] for row in going_on]
    return completions


def _draw(scores: Tensor, streams: list[np.random.Generator]) -> Tensor:
    """Sample each row with its own random stream, by the Gumbel-max trick, which rounding rarely changes.

    It draws a block of the vocabulary and then a token within it, so it needs only 2√V random numbers.
    """
    size = math.isqrt(scores.shape[1] - 1) + 1
    blocks = F.pad(scores, (0, size * size - scores.shape[1]), value=-math.inf).view(-1, size, size)
    noise = np.stack([stream.gumbel(size=(2, size)) for stream in streams], 1)
    of_blocks, of_tokens = forward.without_waiting(torch.from_numpy(noise).float(), scores.device)
    block = (blocks.logsumexp(-1) + of_blocks).argmax(-1)
    token = (blocks[torch.arange(len(block), device=block.device), block] + of_tokens).argmax(-1)
    return block * size + token
