"""The post-mortem's checks, which infer from a trained model's measurements what is wrong with it.

Root causes come first, since after an error the later checks would only find its effects.
The thresholds were set with benchmarks/postmortem.py.
"""

import json
import math
from collections.abc import Iterator

import numpy as np
import torch

from surefit.architectures import vocabulary
from surefit.base.errors import Finding, Skip
from surefit.checks.findings import check, error, note, warning
from surefit.diagnosis.measuring import BASE, PLAIN, SAVED, Examination, Measures, Score, per_token, total

NEAR_CHANCE = 0.65  # a loss is near chance from this share of the loss of guessing
FORGOTTEN = 1.4  # a model has forgotten ordinary text if its loss there is this many times the base's
IMPROBABLE = 0.1  # a model that gives its stop token a lower probability has not learned to stop
TOKENIZER_FILES = "tokenizer.json, tokenizer_config.json and any other vocabulary files"


def _base(found: Examination) -> Measures:
    if not found.base:
        raise Skip(found.subject.no_base)
    return found.base


def _data(found: Examination) -> list[Score]:
    if not found.own.data:
        raise Skip(found.subject.no_data)
    return found.own.data


def _is_near_chance(scores: list[Score], measures: Measures) -> bool:
    return not per_token(scores) < NEAR_CHANCE * measures.chance  # written so that NaN counts as near chance


def _data_ratio(found: Examination) -> float | None:
    """The model's loss on its training data, divided by the base's."""
    if not (found.base and found.own.data and len(found.base.data) == len(found.own.data)):
        return None
    return total(found.own.data) / max(1e-9, total(found.base.data))


def _on_ordinary(found: Examination) -> str:
    name = found.language
    loss = per_token(found.own.ordinary[name])
    base = f"the base's is {per_token(found.base.ordinary[name]):.1f}, and " if found.base else ""
    return f"its loss on ordinary {name} is {loss:.1f} ({base}guessing gives {found.own.chance:.1f})"


@check("tokenizer-mismatch")
def tokenizer_mismatch(found: Examination) -> Iterator[Finding]:
    subject = found.subject
    own = found.own
    copy = f"copy the {TOKENIZER_FILES} of {subject.base} into {subject.name}"
    if not subject.has_tokenizer:
        message = f"{subject.name} has no tokenizer, so the base's was used here"
        yield warning(message, copy)
    base = _base(found)
    name = found.language
    moved = vocabulary.moved_ids(subject.base_tokenizer, subject.tokenizer)
    if not moved:
        return
    first, then, now = moved[0]
    told = (
        f"{len(moved):,} ids mean another token than in the base's tokenizer (id {first} is {now!r}, not "
        f"{then!r})"
    )
    with_own = total(own.ordinary[name])
    with_base = total(own.with_base_tokenizer[name])
    if with_own < min(with_base, FORGOTTEN * total(base.ordinary[name])):
        yield note(f"{told}, and the model has learned them well")
        return
    told += (
        f"; {_on_ordinary(found)}, and {per_token(own.with_base_tokenizer[name]):.1f} with the base's "
        "tokenizer"
    )
    # Ids that the model never saw give a loss above that of guessing, so a low one shows training on them.
    was_trained_so = own.data and per_token(own.data) < 0.8 * own.chance
    is_intact = with_base < FORGOTTEN * total(base.ordinary[name]) and not was_trained_so
    again = f"it was trained on those ids: train again with the tokenizer of {subject.base}, and a new cache"
    yield error(told, copy if is_intact else again)


def _changed_share(found: Examination) -> float | None:
    """The fraction of weights that differ from the base's, in the matrix where it is largest."""
    own, base = found.own.weights, _base(found).weights
    same = [name for name in own if name in base and own[name].shape == base[name].shape]
    return max(float((own[name] != base[name]).float().mean()) for name in same) if same else None


@check("unchanged")
def unchanged(found: Examination) -> Iterator[Finding]:
    own = found.own
    base = _base(found)
    share = _changed_share(found)
    ratio = _data_ratio(found)
    pairs = zip(
        own.ordinary[found.language] + own.data, base.ordinary[found.language] + base.data, strict=False
    )
    gaps = [np.abs(a.losses - b.losses).mean() for a, b in pairs if a.losses.shape == b.losses.shape]
    gap = float(np.mean(gaps)) if gaps else math.inf
    learned_little = gap < 0.1 and (ratio is None or ratio > 0.97)
    dtype = str(found.stored_dtype).removeprefix("torch.")
    fix = (
        "check the learning rate, that some weights require a gradient, and that the trained model was saved"
    )
    if own.adapter_is_zero and gap < 1e-4:
        message = "the adapter is all zeros, as it was before training"
    elif share == 0 and gap < 1e-2:
        message = f"its weights equal those of {found.subject.base}"
        if dtype != "float32":
            fix += "; if an adapter was merged in, merge it in float32"
    elif share is not None and share < 0.5 and learned_little and found.stored_dtype != torch.float32:
        message = (
            f"it is saved in {dtype}, and rounding took the training away: in every matrix, {1 - share:.0%} "
            f"or more of the weights equal the base's, and a token's loss differs by {gap:.3f}"
        )
        fix = "serve the adapter unmerged, or merge and save in float32; in full tuning, keep float32 weights"
    elif gap < 0.01:
        message = f"it has hardly changed: a token's loss differs from the base's by {gap:.4f}"
        fix = "raise the learning rate, or train for longer"
    else:
        return
    yield error(message, fix)


@check("labels")
def labels(found: Examination) -> Iterator[Finding]:
    """Find a model that was trained on labels which were shifted twice."""
    own = found.own
    name = found.language
    # Early in such a run, the model predicts the next token and the one after it about equally well. So does
    # a model that a high learning rate has ruined, but that one is near chance on ordinary text too.
    margin = 0.3 if _is_near_chance(own.ordinary[name], own) else -0.3
    for where, scores in (("its data", own.data), ("ordinary text", own.ordinary[name])):
        # A document's last target is left out, since no token comes after it.
        by_document = [np.stack([score.losses, score.skipping])[:, :-1] for score in scores]
        pairs = np.concatenate([np.zeros((2, 0)), *by_document], 1)
        if pairs.shape[1] < 20:
            continue
        # The losses are capped, since a small model gives one impossible byte a loss of hundreds.
        of_next, of_after = np.minimum(pairs, 2 * own.chance).mean(1)
        if of_after < min(of_next - margin, NEAR_CHANCE * own.chance):
            how = "better than" if of_after < of_next else "nearly as well as"
            yield error(
                f"it skips words: on {where} it predicts the token after next (loss {of_after:.1f}) {how} "
                f"the next ({of_next:.1f}), so the labels were shifted twice",
                "train again with labels equal to input_ids: the model's loss shifts them itself",
            )
            return


@check("damaged-weights")
def damaged_weights(found: Examination) -> Iterator[Finding]:
    own = found.own
    name = found.language
    ratio = _data_ratio(found)
    if own.broken:
        message = f"{len(own.broken):,} of its tensors are not finite, such as {own.broken[0]}"
        fix = "go back to a checkpoint before the loss turned NaN; then use bfloat16, or a lower rate"
        yield error(message, fix)
        return
    if found.subject.record and not found.subject.options.get("model_name_or_path"):
        raise Skip(found.subject.no_base)
    knew_it = not (found.base and _is_near_chance(found.base.ordinary[name], found.base))
    has_learned = ratio < 0.9 if ratio else bool(own.data) and per_token(own.data) < 0.3 * own.chance
    is_lost = knew_it and _is_near_chance(own.ordinary[name], own) and not has_learned
    # Even a poor run gets better at its own rows. A tuned model may be worse at rows that it never saw.
    never_ends = own.stop_chances and np.median(own.stop_chances) < IMPROBABLE and found.subject.has_examples
    is_worse = ratio and ((ratio > 1.15 and _rise(found) > 1.15) or (ratio > 1.05 and never_ends))
    if is_lost or is_worse:
        message = _on_ordinary(found)
        if ratio:
            message += f", and on its own data it is {ratio:.1f} times the base's"
        fix = (
            "it was trained on other ids than this tokenizer gives, or at a rate far too high: delete any "
            "token cache, and train again with the base's own tokenizer, at the default learning rate"
        )
        if found.base:
            yield error(message, fix)
        else:
            yield warning(message, f"{fix}; --base_model shows if only the saved tokenizer is wrong")


@check("template-lost")
def template_lost(found: Examination) -> Iterator[Finding]:
    subject = found.subject
    openings = found.own.openings
    served = found.served
    file = f"{subject.name}/chat_template.jinja"
    copy = f"copy the chat template of {subject.base} to {file}"
    is_running_text = subject.rows and not subject.has_examples
    if found.fitting != served and (served == SAVED or found.fitting not in PLAIN):
        under = (
            f"{openings[served]:.1f} with {served}" if served in openings else f"{served} refuses the rows"
        )
        message = (
            "it was trained with another template than it is served with: the start of an answer has a "
            f"loss of {openings[found.fitting]:.1f} with {found.fitting}, and {under}"
        )
        source = found.templates[found.fitting].source
        fix = copy if found.fitting == BASE else f"put this in {file}: {source}"
        yield warning(message, fix)
    elif served != SAVED and subject.base_tokenizer.chat_template and not is_running_text:
        yield warning("it has no chat template, and its base has one", copy)
    elif served != SAVED and subject.has_examples:
        gap = "nothing" if found.fitting == served else found.fitting
        message = (
            f"it has no chat template; of the known layouts, it fits {gap} between prompt and answer best"
        )
        fix = "serve it with exactly the layout that it was trained with"
        yield note(message, fix)
    _data(found)  # without data, the check is also listed as skipped


def _rise(found: Examination) -> float:
    """The model's loss on ordinary text, divided by the base's."""
    return total(found.own.ordinary[found.language]) / total(_base(found).ordinary[found.language])


def _recited(scores: list[Score]) -> int:
    """The number of rows that greedy decoding would repeat. Short or common answers prove nothing."""
    long = {score.targets.tobytes(): score for score in scores if len(score.targets) > 8}
    return sum((score.guesses == score.targets)[1:-1].mean() >= 0.97 for score in long.values())


@check("overfitted")
def overfitted(found: Examination) -> Iterator[Finding]:
    data, base = _data(found), found.base
    fix = "train for fewer epochs or on more rows, and keep the step with the lowest held-out loss"
    recited = _recited(data) - (_recited(base.data) if base else 0)
    if recited >= max(2, 0.5 * len(data)) and _recited(found.own.held_out) < recited / 2:
        message = f"it recites: {recited} of {len(data)} training rows come back word for word"
        yield warning(message, fix)
    elif base and base.held_out and total(found.own.held_out) > 1.05 * total(base.held_out):
        now, then = per_token(found.own.held_out), per_token(base.held_out)
        message = (
            f"its held-out loss is {now:.2f}, above the base's {then:.2f}; on its own rows it has "
            f"{per_token(data):.2f}"
        )
        yield warning(message, fix)


def _written_stop(found: Examination) -> int | None:
    """The special token with which the model most often ends its answers."""
    special = {i for i, token in found.subject.tokenizer.added_tokens_decoder.items() if token.special}
    if found.own.data:
        ends = [int(score.guesses[-1]) for score in found.own.data if score.is_whole]
        ends = [i for i in ends if i in special]
    else:  # take the first special token of each generated answer
        ends = [
            next(i for i in answer if i in special) for answer in found.own.answers if special & set(answer)
        ]
        ends = [i for i in ends if i in found.templates[found.served].stop_ids]
    return max(ends, key=ends.count) if ends else None


@check("never-stops")
def never_stops(found: Examination) -> Iterator[Finding]:
    subject = found.subject
    served = found.templates[found.served]
    written = _written_stop(found)
    expected = found.templates[found.fitting].stop_ids
    if written is None and expected and set(expected).isdisjoint(subject.stops):
        written = expected[-1]
    if written is not None and written not in subject.stops:
        special = subject.tokenizer.added_tokens_decoder
        stops = json.dumps([written, *(i for i in subject.stops if i in special)])
        message = f"it ends with {served.decode([written])!r} (id {written}), "
        message += f"but generation stops only at {subject.stops or 'nothing'}"
        fix = f'put "eos_token_id": {stops} in {subject.name}/generation_config.json'
        yield error(message, fix)
        return
    _data(found)  # without data, the rest is skipped
    if not (subject.has_examples and found.own.stop_chances):
        return
    chance = float(np.median(found.own.stop_chances))
    if chance < IMPROBABLE:
        message = f"where its training answers end, a stop token has a probability of {chance:.2g}"
        fix = (
            f"train again with {served.eos!r} as the last target of each row; if it is the pad token too, "
            "mask padding by position, and not by its id"
        )
        yield warning(message, fix)


@check("forgetting")
def forgetting(found: Examination) -> Iterator[Finding]:
    name = found.language
    fix = "use a lower rate, fewer steps or LoRA, or mix in ordinary text with --mix"
    fix += "; if the model is for this one task only, it does not matter"
    if (
        found.subject.origin
        and found.origin
        and total(found.own.ordinary[name]) > FORGOTTEN * total(found.origin[name])
    ):
        first = f"its first base, {found.subject.origin[0]}, has {per_token(found.origin[name]):.1f}"
        message = f"over its runs it got worse at other text: {_on_ordinary(found)}; {first}"
        yield warning(message, fix)
    elif _rise(found) > FORGOTTEN:
        yield warning(f"it got worse at other text: {_on_ordinary(found)}", fix)
