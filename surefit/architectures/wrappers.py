"""Reach a transformers model inside what an edited script may have wrapped around it."""

from transformers import PreTrainedModel


def unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    """Both wrappers share their layers with the model, but rename its weights and its `base_model`."""
    model = getattr(model, "_orig_mod", model)  # torch.compile
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # peft
