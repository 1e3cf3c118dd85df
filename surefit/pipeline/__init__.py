"""Run one rank's stage of a pipeline: the model's own forward, in which other stages' parts do nothing."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage
from transformers import PreTrainedModel

from surefit import distributed, models
from surefit.architectures.families import family_of
from surefit.architectures.parts import blocks_of, decoder_of, tower_weights
from surefit.base.errors import UserError
from surefit.data.batches import MicroBatch
from surefit.forward import Batch, hidden_states, logit_transform_of, loss_of_hidden, to_device
from surefit.job import Job
from surefit.kernels.loss import Formula, cross_entropy, head_losses


class PassThrough(torch.nn.Module):
    """Stands in for a block or a norm that another stage runs."""

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return hidden_states


class Elsewhere(PassThrough):
    """Stands in for an embedding or a head that another stage runs.

    If that layer's weight is tied to one on this stage, `weight` is that one, so that a script's edit reaches
    it.
    """

    def __init__(self, tied: torch.nn.Parameter | None) -> None:
        super().__init__()
        # The weight is not registered, or it would be a second parameter of the model.
        vars(self)["weight"] = torch.nn.Parameter(torch.empty(0, 0)) if tied is None else tied

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        yield vars(self)["weight"]


class NoPositions(torch.nn.Module):
    """Stands in for a table of position embeddings, which the first stage has already added."""

    def forward(self, position_ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device=position_ids.device)


class Entrance(torch.nn.Module):
    """Stands in for the block before a later stage's first, and returns what the stage received.

    Whatever the decoder has done to its input embeddings by then, such as scaling them, is thus discarded.
    """

    def note(self, _decoder: torch.nn.Module, _arguments: tuple, kwargs: dict[str, Any]) -> None:
        self.received = kwargs["inputs_embeds"]

    def forward(self, *_: Any, **__: Any) -> torch.Tensor:
        return vars(self).pop("received")


def keep_only(model: PreTrainedModel, layers: range) -> None:
    """Cut an empty model down to one stage. What is left keeps its name, so checkpoints need no renaming."""
    decoder = decoder_of(model)
    blocks = blocks_of(model)
    family = family_of(model.config)
    towers = {model.get_parameter(name) for name in tower_weights(model)}
    for index in set(range(len(blocks))) - set(layers):
        blocks[index] = PassThrough()
    head = model.get_output_embeddings().weight
    is_end = layers.start == 0 or layers.stop == len(blocks)
    tied = head if is_end and head is model.get_input_embeddings().weight else None
    if layers.start > 0:
        blocks[layers.start - 1] = entrance = Entrance()
        decoder.register_forward_pre_hook(entrance.note, with_kwargs=True)
        model.set_input_embeddings(Elsewhere(tied))
        if family and family.position_embedding:
            setattr(decoder, family.position_embedding, NoPositions())
        _drop(model, towers)  # only the first stage keeps the towers, for the export
    if layers.stop < len(blocks):
        setattr(decoder, family.final_norm if family else _final_norm(decoder), PassThrough())
        model.set_output_embeddings(Elsewhere(tied))
    if len(layers) < len(blocks):
        model.forward = _refuse_plain_call


def _drop(module: torch.nn.Module, unwanted: set[torch.Tensor]) -> None:
    """Remove these parameters, and every submodule that holds no others."""
    if not unwanted:
        return
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter in unwanted:
            setattr(module, name, None)
    for name, child in list(module.named_children()):
        held = set(child.parameters())
        if held and held <= unwanted:
            setattr(module, name, None)
        elif held & unwanted:
            _drop(child, unwanted)


def _final_norm(decoder: PreTrainedModel) -> str:
    """The name of the final norm, which ends the config's pipeline plan.

    Some models that are built like Llama have no plan.
    """
    plan = decoder.config.base_model_pp_plan
    return list(plan)[-1] if plan else "norm"


def _refuse_plain_call(*_: Any, **__: Any) -> NoReturn:
    raise UserError(
        "model(...) and model.generate(...) need all the layers, and a pipeline stage has only some",
        "use --sample_prompt, or run a batch through all stages with stage.relay",
    )


class Stage(torch.nn.Module):
    """One rank's part of the model, as the module that torch's pipeline engine runs.

    The engine needs one fixed shape for what stages send, so hidden states are padded to be sent, but not
    computed on.
    """

    def __init__(self, job: Job, model: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.job = job
        self.model = model
        self.device = device
        self.index = job.ranks.rank
        self.count = job.ranks.size
        self.is_first = self.index == 0
        self.is_last = self.index == self.count - 1
        # The tokens that the buffers hold: the longest micro-batch, and room for a filler document.
        self.capacity = job.train.longest_batch(job.opts.per_device_train_batch_size) + 2
        self.batches: list[Batch] = []  # of the current step; the engine passes their numbers

        # A tied embedding exists on the first stage and on the last.
        is_tied = bool(job.skeleton.all_tied_weights_keys) and self.count > 1
        self.ends = dist.new_group([0, self.count - 1]) if is_tied else None
        end = model.get_input_embeddings() if self.is_first else model.get_output_embeddings()
        self.tied = [end.weight] if is_tied and (self.is_first or self.is_last) else []

    def for_engine(self) -> PipelineStage:
        """With the shapes given, the engine need not find them by a trial run."""
        hidden = torch.empty(1, self.capacity, self.job.sizes.hidden_size, device="meta", requires_grad=True)
        inputs = torch.empty(1, dtype=torch.long, device="meta") if self.is_first else hidden
        return PipelineStage(self, self.index, self.count, self.device, input_args=inputs, output_args=hidden)

    def load(self, micro_batches: Iterable[MicroBatch], count: int) -> None:
        """Take a step's micro-batches, and empty ones up to the `count` that the schedule is built for."""
        given = list(micro_batches)
        empty = self.job.train.batch(np.arange(0))
        self.batches = [to_device(micro, self.device) for micro in given + [empty] * (count - len(given))]

    def _hidden_states(self, batch: Batch, received: torch.Tensor | None) -> torch.Tensor:
        with models.autocast(self.job, self.device):
            return hidden_states(self.model, batch, None if self.is_first else received)

    def forward(self, received: torch.Tensor, number: torch.Tensor) -> torch.Tensor:
        batch = self.batches[int(number)]
        tokens = batch.input_ids.shape[1]
        hidden = self._hidden_states(batch, None if self.is_first else received[:, :tokens])
        # Even the last stage pads its output, since older engines check that shape too.
        padded = F.pad(hidden, (0, 0, 0, self.capacity - tokens))
        return padded.requires_grad_()  # the engine expects this even of a frozen stage

    def summed_loss(self, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        with models.autocast(self.job, self.device):
            return loss_of_hidden(self.model, hidden, batch)

    def token_losses(
        self, hidden: torch.Tensor, batch: Batch, formula: Formula = cross_entropy
    ) -> torch.Tensor:
        """Like `forward.token_losses`, but from the hidden states that the last stage returned."""
        head = self.model.get_output_embeddings()
        with models.autocast(self.job, self.device):
            return head_losses(
                [hidden[0, batch.predictors]],
                [head],
                batch.targets,
                formula,
                [logit_transform_of(self.model)],
            )

    def relay(self, micro: MicroBatch) -> tuple[torch.Tensor, Batch]:
        """A forward pass of any length through all stages, for evaluation. The last stage has the result."""
        batch = to_device(micro, self.device)
        received = torch.empty(*batch.input_ids.shape, self.job.sizes.hidden_size, device=self.device)
        if not self.is_first:
            dist.recv(received, self.index - 1)
        hidden = self._hidden_states(batch, received)
        if not self.is_last:
            dist.send(hidden.contiguous(), self.index + 1)
        return hidden, batch

    def sum_tied_gradient(self) -> None:
        distributed.sum_gradients(self.tied, self.ends)

    def gradient_norm(self) -> float:
        """The norm of the whole model's gradient, with the tied embedding counted once."""
        repeated = self.tied[0] if self.tied and self.is_last else None
        return distributed.gradient_norm(p for p in self.parameters() if p is not repeated)
