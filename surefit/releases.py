"""All that the stored runs of earlier releases need. No other file knows one release from another.

The releases are 0.1 (19a52f3), 161665d and 092bd0b. Their data rules have the numbers 1, 2 and 3.
"""

import copy
import math
import os
import re
from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefit.base import libraries, storage
from surefit.data import encoding
from surefit.options import TODAY, DataRules

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_RULES = {TODAY.number: TODAY}
_RULES[3] = TODAY._replace(
    number=3,
    finds_splits=False,
    leaves_out_sources=False,
    leaves_out_unanswered=False,
    masks_history=False,
    keeps_cue=False,
    keeps_sides_whole=False,
    refuses_flaws=False,
)
_RULES[2] = _RULES[3]._replace(
    number=2,
    leaves_out_rows=False,
    reads_choices=False,
    takes_tokenizer_class=False,
    draws_samples=False,
    holds_out_by_text=False,
    keeps_tokens=False,
)
_RULES[1] = _RULES[2]._replace(
    number=1,
    skips_licences=False,
    holds_out_equal_rows=False,
    groups_by_tokens=False,  # other micro-batches would get other dropout masks
)
READ_DIFFERENTLY = (
    "this run began in an earlier release, and keeps its block size, samples, split and rows. If its rows "
    "have any of these, they are read differently now: a system prompt in parts, turn markers within turns, "
    "a turn that is marked as not to be learned, nulls in tools and calls, or spaces after separators"
)
_DEFAULT_RATES = (5e-5, 1e-6)  # of supervised tuning, and of DPO and GRPO
_SCRIPTS = (  # the hashes of the ten trainers of 092bd0b
    "d5177e71be17", "74313f27d8a7", "002a8579c617", "333da1a1db9f", "1dd9c4e6488d", "120bf552d958",
    "e6670c478a82", "d6f3f2b06bf5", "27ebeb55892e", "3b1a35d343d6",
)  # fmt: skip
_CLOCK_SLACK = 5  # seconds


def upgraded(entries: dict[str, Any]) -> dict[str, Any]:
    """Complete the entries of a run.json or a state.json with those that its release did not write."""
    identity, options = entries["identity"], entries.get("options", {})
    rules = 1 if entries.get("began_in_release_0_1", True) else 2
    identity.setdefault("reading", {"rules": rules, "cuts": True, "day": date.today().isoformat()})
    # A learning rate that was not a default must have been typed. There was no warm-up by default.
    rate = identity["settings"]["--learning_rate"]
    default_rate = {"learning_rate": rate} if rate in _DEFAULT_RATES else {}
    identity.setdefault("defaults", default_rate | {"warmup_ratio": 0.0})
    if options.get("max_steps", 0) < 0:
        entries.setdefault("passes", options["num_train_epochs"])
    entries.setdefault("reads_rows", bool(entries.get("trained_prompts")))
    return entries


def data_rules(number: int, encodings: dict[str, str] | None) -> DataRules:
    """`encodings` are those that the run has recorded, by the hashes of its files."""
    rules = _RULES.get(number, TODAY)
    if encodings is None:
        return rules._replace(known_encoding=_as_it_was_detected)
    return rules._replace(known_encoding=lambda path: encodings.get(storage.hash_file_once(path)))


def _as_it_was_detected(path: Path) -> str | None:
    """The code page that charset-normalizer chose for a file that is not Unicode, from the same sample."""
    chunks = encoding.chunks(path)
    sample = next((chunk + next(chunks, b"") for chunk in chunks if not chunk.isascii()), b"")
    first = re.search(rb"[\x80-\xff]", sample)
    if not first:
        return None
    libraries.require(f"resuming a run on {path}", "charset_normalizer")
    from charset_normalizer import from_bytes

    whole_letters = re.match(rb"(?s)(?:.{4})+(?<=[\0-/])", sample)
    if whole_letters and len(sample) % encoding.CHUNK == 0:
        sample = whole_letters[0]
    sample = sample[max(0, first.start() // 4 * 4 - 64) :]
    found = from_bytes(
        sample, steps=16, threshold=math.inf, cp_exclusion=["utf_7", "johab"], preemptive_behaviour=False
    ).best()
    return found.encoding if found and not found.encoding.startswith("utf") else None


def is_an_upgrade(then: dict[str, Any], now: dict[str, Any], is_a_copy: bool) -> bool:
    """Whether a released script of ours made a run, and only that script has changed since."""
    if then.get("edited") is False:  # as the first releases marked their own scripts
        return True
    if is_a_copy or not then or then["name"] != now.get("name"):
        return False
    # The hash of the script comes first, and those of the reward functions follow.
    script, rewards = then["hash"][:12], then["hash"][12:]
    return script in _SCRIPTS and rewards == now["hash"][12:]


def seems_unchanged(file: Path, record: Path) -> bool:
    """Judge a file by its modification time, for an old record that lists names without hashes.

    The record was written after the files that it lists.
    """
    entries = storage.read_json(record)
    name = file.relative_to(record.parent).as_posix()
    if name == "README.md" and "files" not in entries and entries.get("card") != storage.hash_file(file):
        return False
    is_listed = name in entries.get("files", ()) or name.split("/")[0] in entries.get("exported", ())
    return is_listed and file.stat().st_mtime <= record.stat().st_mtime + _CLOCK_SLACK


def sampled_hash(weight_files: list[Path]) -> str:
    """A hash of samples from all over a model's weights. Earlier releases identify a base by this alone."""
    samples = []
    for path in weight_files:
        with open(path, "rb") as file:
            size = path.stat().st_size
            samples += [os.pread(file.fileno(), 64, size * part // 256).hex() for part in range(256)]
    return storage.hash_value(samples)


def first_skeleton(
    declared: "PreTrainedConfig", config: "PreTrainedConfig", skeleton: "PreTrainedModel", trust: bool
) -> "PreTrainedModel":
    """The model as release 0.1 built it, from the `declared` config alone. Its shapes identify a run."""
    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    from surefit.architectures.parts import is_multimodal
    from surefit.architectures.weights import empty_model

    is_untied = getattr(declared, "tie_word_embeddings", None) != getattr(config, "tie_word_embeddings", None)
    has_own_head = hasattr(config, "_has_own_head")  # this is known only once the weights are downloaded
    if not (has_own_head or is_untied or is_multimodal(declared)):
        return skeleton
    if has_own_head or type(declared) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return empty_model(declared, trust)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(declared), trust_remote_code=trust)


def stored_name(
    name: str,
    stored: Collection[str],
    manifest: dict[str, Any],
    first: "PreTrainedModel",
    skeleton: "PreTrainedModel",
) -> str | None:
    """An old checkpoint's name for a weight that it lacks under today's name. None if it had no such weight.

    Release 0.1 built some multimodal models as their language model alone, tied what the config called tied,
    and left some experts without an adapter.
    """
    from surefit.architectures.merging import is_of_adapter
    from surefit.architectures.parts import tower_weights

    if type(first) is not type(skeleton):
        if name in tower_weights(skeleton):
            return None
        name = name.replace("language_model.", "")
    if name in stored:
        return name
    if "optimizers" not in manifest and ".experts." in name and is_of_adapter(name):
        return None
    return first.all_tied_weights_keys.get(name, name)
