"""Refuse, before step 1, an edited model that could not be saved, resumed or exported as it trains."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from surefit.architectures import pretrained
from surefit.architectures.conversion import Shapes
from surefit.base import console
from surefit.base.errors import UserError
from surefit.base.ranks import Ranks
from surefit.job import Job
from surefit.output import description
from surefit.output.export import first_gap

_SAMPLE = "It's 1984:  12,345 lamps.\n\n\t등대 маяк 灯台"


def check_export(skeleton: PreTrainedModel, own_shapes: list[Shapes], speaks: bool) -> None:
    """`own_shapes` are those that each writing rank would export."""
    shapes = {name: shape for own in own_shapes for name, shape in own.items()}
    if gap := first_gap(skeleton, shapes):
        fix = "keep the model's layers as its config describes them, or change model.config to match"
        raise UserError(f"this model could not be exported: {gap}", fix)
    holders = Counter(name for own in own_shapes for name in own)
    if twice := [name for name, _ in skeleton.named_parameters() if holders[name] > 1]:
        raise UserError(f"two stages hold {twice[0]}", "give each layer to one stage")
    if (added := sorted(shapes.keys() - skeleton.state_dict().keys())) and speaks:
        console.warn(f"{added[0]} is not part of this architecture: it is saved, but transformers ignores it")


def check_ties(skeleton: PreTrainedModel, tensors: dict[str, Any]) -> None:
    for copy, original in skeleton.all_tied_weights_keys.items():
        if copy in tensors and original in tensors and tensors[copy] is not tensors[original]:
            raise UserError(
                f"the config ties {copy} to {original}, but the model does not: the export would lose it",
                "set model.config.tie_word_embeddings = False",
            )


def agree_on_tied_copies(ranks: Ranks, copies: dict[str, Any], groups: dict[Any, dict[str, Any]]) -> None:
    """Two stages hold a tied weight, and must treat it as one: frozen on either, it is frozen on both."""

    def treatment(parameter: Any) -> str | None:
        settings = {name: value for name, value in groups.get(parameter, {}).items() if name != "params"}
        return repr(settings) if parameter.requires_grad else None

    told = ranks.gather({name: treatment(parameter) for name, parameter in copies.items()})
    for name in sorted({name for own in told for name in own}):
        treatments = {own[name] for own in told if name in own}
        if None in treatments:
            if name in copies:
                copies[name].requires_grad_(False)
            if len(treatments) > 1 and ranks.first:
                console.warn(f"{name} and the head are one weight, frozen on one stage, and now on both")
        elif len(treatments) > 1:
            raise UserError(
                f"the head is tied to {name}, but the first and the last stage would update it differently",
                "put the embedding and the head in the same optimizer group",
            )


def check_config(config: PreTrainedConfig) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            config.save_pretrained(folder)
        except Exception as error:  # each architecture validates in its own way
            cause = " ".join(str(error).split())
            raise UserError(f"the edited config could not be saved: {cause}", "mend model.config") from None


def warn_of_idle_weights(ranks: Ranks, idle: list[str]) -> None:
    """Trainable weights that no optimizer has. That is no error, since the loop may add them to one later."""
    idle = [name for own in ranks.gather(idle) for name in own]
    if idle and ranks.first:
        console.warn(
            f"{console.counted(len(idle), 'weight')}, such as {idle[0]}, would get gradients, but no "
            "optimizer that is saved has them: freeze them, or give State a list of all the optimizers"
        )


def check_tokenizer(job: Job) -> None:
    """The model's type may decide a tokenizer's class, and classes split text differently."""
    with tempfile.TemporaryDirectory() as folder:
        description.write(Path(folder), job, job.export_dtype)
        served = pretrained.load_tokenizer(folder, job.opts.trust_remote_code)
    texts = [_SAMPLE, job.tokenizer.decode(job.train.cache.ids[:2048].tolist())]
    if all(served.encode(text) == job.tokenizer.encode(text) for text in texts):
        return
    message = (
        f"transformers would load the export's tokenizer as {type(served).__name__}, "
        "which gives other ids than this run trains on"
    )
    if job.opts.data_rules.takes_tokenizer_class:
        fix = "copy the tokenizer's files beside the model's config.json, and drop --tokenizer_name"
        raise UserError(message, fix, "round-trip")
    console.warn(f"{message}; load it with PreTrainedTokenizerFast")  # a run that has begun must resume
