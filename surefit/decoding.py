"""Run a model a token at a time, for the sampler.

Both classes hold the `logits` of each row's next token. `read` takes one more token for each row, and
updates them. `keep` may drop rows, which leaves the logits stale until the next `read`. `close` frees all.

`OwnCache` is for models that `forward.can_share` accepts. It reads the prompts as training does, with no
padding and with shared prefixes computed once, and never makes the host wait for the device itself.
`LibraryCache` takes any other model.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import Cache, PreTrainedModel

from surefit import forward
from surefit.architectures.parts import decoder_of, is_compiled
from surefit.data.batches import MicroBatch
from surefit.data.schema import IGNORED
from surefit.kernels import cached, cuda, loss
from surefit.kernels.attention import Documents

# A slot holds one token's keys and values. The cache grows in pieces, since most answers end early.
SPARE_SLOTS = 256
STEPS_BEFORE_A_GRAPH = 4  # recording one takes about as long, and a short answer would not repay it
# Dropping finished rows means recording again. That pays once they are this many, and half of the batch.
ROWS_WORTH_A_GRAPH = 64


class OwnCache:
    """Each prompt gets `samples` rows, with `room` for new tokens. `logits` are those of the next token.

    On a GPU, launching a step's kernels takes several times as long as running them. So there, steps keep
    their shapes for as long as they can, and a CUDA graph replays them.
    Under torch.compile, the shapes never change.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], samples: int, room: int):
        self._backbone, self._project, device = decoder_of(model), _head_of(model), model.device
        self._is_compiled, self._may_replay = is_compiled(model), _may_replay(model)
        self._replay: Callable[[], Tensor] | None = None

        lengths = np.array([len(prompt) for prompt in prompts])
        ends, lengths = lengths.cumsum().repeat(samples), lengths.repeat(samples)
        self._used = width = int(lengths.max())
        self._first_replayed, self._most_slots = width + STEPS_BEFORE_A_GRAPH, width + room
        slots = np.arange(width + (room if self._is_compiled else min(room, SPARE_SLOTS)))
        # Each slot's index in the packed row. Slots before a prompt get any index, and are never visible.
        places = (ends[:, None] - width + slots[:width]).clip(0)
        documents = [(np.array(prompt), np.full(len(prompt), IGNORED)) for prompt in prompts]
        batch = forward.to_device(MicroBatch.of(documents), device)
        # They go in as `predictors`, since `sharing_prompts` maps those indices into its shorter row.
        batch = forward.sharing_prompts(model, replace(batch, predictors=torch.tensor(places, device=device)))

        # A step reads only these tensors, and they change in place, as a graph needs them to.
        self._tokens = batch.input_ids.new_zeros(1, len(lengths))
        self._positions = torch.tensor(lengths[None] - 1, device=device)
        self._slot = torch.tensor([width - 1], device=device)
        visible = (width - lengths[:, None] <= slots) & (slots < width)
        self._visible = torch.tensor(visible[:, None, None], device=device)

        self._prompts = cached.Prompts(batch.predictors, len(slots), self._is_fixed)
        packed = replace(batch.documents, cache=self._prompts)
        try:
            with torch.compiler.set_stance("force_eager"):  # it runs once, and is not worth compiling
                hidden = self._run(batch.input_ids, batch.position_ids, packed)
            self.logits = self._project(hidden[batch.predictors[:, -1]])
        except BaseException:  # after a lack of memory, the sampler tries fewer prompts
            self.close()
            raise

    @property
    def _is_fixed(self) -> bool:
        """Whether a step reads the unused slots too, so that its shapes stay the same."""
        return self._is_compiled or self._may_replay

    def read(self, ids: Tensor) -> None:
        """`ids` has each row's tokens so far, of which the last is new."""
        if self._used == self._visible.shape[-1]:
            self._grow(min(SPARE_SLOTS, self._most_slots - self._used))
        self._tokens.copy_(ids[:, -1])
        self._positions += 1
        self._slot += 1
        self._visible[..., self._used].fill_(True)
        self._used += 1
        if self._may_replay and not self._replay and self._used > self._first_replayed:
            self._replay = cuda.as_graph(self._next_logits)
            self._may_replay = self._replay is not None
        self.logits = self._replay() if self._replay else self._next_logits()

    def _grow(self, slots: int) -> None:
        self._replay = None
        self._visible = F.pad(self._visible, (0, slots))
        for layer in self._prompts.layers:
            cached.grow(layer, slots)

    def _next_logits(self) -> Tensor:
        visible = self._visible if self._is_fixed else self._visible[..., : self._used]
        ones = [1] * len(visible)
        offsets = torch.arange(len(ones) + 1, dtype=torch.int32, device=visible.device)
        documents = Documents(ones, offsets, cache=cached.NextTokens(self._slot, visible))
        return self._project(self._run(self._tokens, self._positions, documents))

    def _run(self, ids: Tensor, positions: Tensor, documents: Documents) -> Tensor:
        return forward.run_decoder(self._backbone, positions, documents, input_ids=ids)[0][0]

    def keep(self, rows: Tensor) -> bool:
        """Drop all other rows, and say whether that was done."""
        idle = len(self._visible) - len(rows)
        if self._is_compiled or (self._replay and idle < max(len(rows), ROWS_WORTH_A_GRAPH)):
            return False
        self._replay = None
        for layer in self._prompts.layers:
            cached.keep_rows(layer, rows, self._used)
        self._tokens, self._positions = self._tokens[:, rows], self._positions[:, rows]
        self._visible = self._visible[rows]
        return True

    def close(self) -> None:
        self._replay = None
        for layer in self._backbone.modules():
            vars(layer).pop("cached_keys", None)
            vars(layer).pop("cached_values", None)


def _may_replay(model: PreTrainedModel) -> bool:
    """A sharded model's hooks gather weights on streams of their own, which a graph cannot hold."""
    has_shards = any(isinstance(p, DTensor) or hasattr(p, "ds_id") for p in model.parameters())
    return model.device.type == "cuda" and not (has_shards or hasattr(model, "fsdp_root"))


def _head_of(model: PreTrainedModel) -> Callable[[Tensor], Tensor]:
    """Under autocast, training subtracts the head's mean row before rounding. Sampling must do the same."""
    head, finish, device = model.get_output_embeddings(), forward.logit_transform_of(model), model.device.type
    if not torch.is_autocast_enabled(device):
        return lambda hidden: finish(head(hidden)).float()
    project = loss.projection(head, torch.get_autocast_dtype(device))
    return lambda hidden: finish(project(hidden))


class LibraryCache:
    """The model's own forward, on padded rows, with the cache that transformers has put into `inputs`."""

    def __init__(self, model: PreTrainedModel, ids: Tensor, samples: int, inputs: dict[str, Any]) -> None:
        self._model, self._inputs = model, inputs
        self._run(ids, is_first=True)
        if samples > 1:  # each prompt has been read once, and now gets a row for each sample
            rows = torch.arange(len(ids), device=ids.device).repeat_interleave(samples)
            self.keep(rows)
            self.logits: Tensor = self.logits[rows]

    def read(self, ids: Tensor) -> None:
        self._run(ids, is_first=False)

    def _run(self, ids: Tensor, is_first: bool) -> None:
        model, inputs = self._model, self._inputs
        new_tokens = 1 if inputs["use_cache"] and not is_first else None  # None is all of them
        prepared = model.prepare_inputs_for_generation(
            ids, next_sequence_length=new_tokens, is_first_iteration=is_first, **inputs
        )
        outputs = model(**prepared, return_dict=True)
        is_seq2seq = model.config.is_encoder_decoder
        # transformers' own loop calls this private method too.
        self._inputs = model._update_model_kwargs_for_generation(outputs, inputs, is_seq2seq)
        self.logits = outputs.logits[:, -1].float()

    def keep(self, rows: Tensor) -> bool:
        for name, value in self._inputs.items():
            if isinstance(value, Cache):
                value.reorder_cache(rows)
            elif isinstance(value, Tensor) and value.ndim > 1:
                # A multimodal model's position ids have one more dimension, before that of the rows.
                self._inputs[name] = value.index_select(-2, rows)
        if encoded := self._inputs.get("encoder_outputs"):
            encoded["last_hidden_state"] = encoded.last_hidden_state[rows]
        return True

    def close(self) -> None:
        self._inputs.clear()
