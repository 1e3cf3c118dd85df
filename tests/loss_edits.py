"""The manual's edits of the loss."""

import torch.nn.functional as F
from editing import ADAMW, cross_entropy

WEIGHTS = [row % 4 / 2 for row in range(19)]


def smoothed(logits, targets, **_):
    return {"loss": F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)}


def weighted(logits, targets, row, **_):
    return {"loss": cross_entropy(logits, targets)["loss"] * WEIGHTS[row] * (1 + 2 * (targets == 0))}


def with_z_loss(logits, targets, **_):
    z_loss = 1e-4 * logits.logsumexp(-1) ** 2
    return {"loss": cross_entropy(logits, targets)["loss"] + z_loss, "z_loss": z_loss}


def with_accuracy(logits, targets, **_):
    return cross_entropy(logits, targets) | {"accuracy": (logits.argmax(-1) == targets).float()}


FROZEN = "for part in model.gpt_neox.embed_in, *model.gpt_neox.layers[:2]: part.requires_grad_(False)"


SGD = """optimizer = torch.optim.SGD([
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim == 1], "lr": 1e-4},
], 0.1, momentum=0.9)"""


ADAPTER = """import peft
model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))"""


STEADY = ADAMW.replace("opts.learning_rate", "opts.learning_rate, eps=1e-6")


EDITS = {  # by title: the model, the flags, and the same in plain torch
    "A flag of your own": ("gpt_neox", "--label_smoothing 0.1", {"terms": smoothed}),
    "A weighted loss": ("gpt2", "--keep_column weight", {"terms": weighted}),
    "A z-loss": ("bloom", "", {"terms": with_z_loss}),  # on the plain path
    "A KL term against the frozen model": ("llama", "", {}),
    # A key bias has no true gradient, and at 1e-8, Adam would scale its noise up to whole steps.
    "An extra metric": ("trained", "--adam_epsilon 1e-6", {"terms": with_accuracy, "optimizer": STEADY}),
    "Frozen layers": ("gpt_neox", "", {"model": FROZEN}),
    "Another optimizer, with groups": ("gptj", "", {"optimizer": SGD}),
    "Your own adapter": ("llama", "", {"model": ADAPTER}),
}
