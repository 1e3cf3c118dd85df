"""surefit's sampler against transformers' padded `generate`, in new tokens per second.

    python benchmarks/sampler.py MODEL gsm8k_test.jsonl --samples 8

Both answer the same questions at a temperature of 1, or greedily with one sample. They take turns.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

from surefit import cli  # before the libraries, which read its settings as they are imported

# isort: split
import torch
from transformers import AutoTokenizer

from surefit import models, sampling
from surefit.architectures.pretrained import as_list

Answers = list[list[int]]


def padded(model: Any, prompts: list[list[int]], samples: int, size: int, **decoding: Any) -> Answers:
    rows, stops, answers = [ids for ids in prompts for _ in range(samples)], decoding["eos_token_id"], []
    for batch in (rows[at : at + size] for at in range(0, len(rows), size)):
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        for new in model.generate(ids, attention_mask=mask, use_cache=True, **decoding)[:, width:].tolist():
            answers.append(new[: next((at + 1 for at, token in enumerate(new) if token in stops), None)])
    return answers


def ours(
    model: Any, prompts: list[list[int]], samples: int, eos_token_id: list[int], **decoding: Any
) -> Answers:
    completions = sampling.generate(model, prompts, samples, stops=eos_token_id, **decoding)
    return [each.ids for own in completions for each in own]


def timed(contender: Callable[[], Answers]) -> tuple[Answers, float]:
    """Its answers, and their tokens per second."""
    start = time.perf_counter()
    answers = contender()
    return answers, sum(map(len, answers)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("questions")
    parser.add_argument("--system_prompt")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    plain = models.load_for_generation(args.model, None, False)
    prepared = models.prepare_for_sampling(models.load_for_generation(args.model, None, False))
    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with open(args.questions, encoding="utf-8") as file:
        questions = [json.loads(row)["question"] for row in islice(file, args.prompts)]
    turns = [[*system, {"role": "user", "content": question}] for question in questions]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    decoding: dict[str, Any] = {"do_sample": True, "top_k": 0} if args.samples > 1 else {"do_sample": False}
    decoding["max_new_tokens"] = args.max_new_tokens
    decoding["eos_token_id"] = as_list(plain.generation_config.eos_token_id)

    contenders = {"surefit": partial(ours, prepared, prompts, args.samples, **decoding)}
    for size in args.batch_sizes:
        contenders[f"generate, batches of {size}"] = partial(
            padded, plain, prompts, args.samples, size, **decoding
        )
    answers, rates = {}, defaultdict(list)
    for _ in range(args.repeats):
        for name, contender in contenders.items():
            answers[name], rate = timed(contender)
            rates[name].append(rate)
    for name, own in rates.items():
        print(f"{name}: {median(own):.4g} tokens a second ({min(own):.4g} to {max(own):.4g})")
    best = max(list(rates)[1:], key=lambda name: median(rates[name]))
    ratios = [own / theirs for own, theirs in zip(rates["surefit"], rates[best], strict=True)]
    print(f"against {best}: {median(ratios):.2f} times the speed ({min(ratios):.2f} to {max(ratios):.2f})")
    if args.samples == 1:
        same = sum(own == theirs for own, theirs in zip(answers["surefit"], answers[best], strict=True))
        print(f"{same} of {len(prompts)} answers are the same")


if __name__ == "__main__":
    cli.set_up()
    main()
