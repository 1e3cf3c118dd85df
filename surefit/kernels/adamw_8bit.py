"""bitsandbytes' AdamW with 8-bit moments, set up as transformers sets it up."""

from typing import Any

import bitsandbytes
import torch


class AdamW8bit(bitsandbytes.optim.AdamW8bit):
    """The `exact` weights keep float32 moments, since an embedding's rows differ too much to share scales."""

    def __init__(self, groups: list[dict[str, Any]], exact: set[torch.Tensor], **settings: Any) -> None:
        super().__init__(groups, **settings)
        # The weights are known by their positions, since DeepSpeed replaces them with float32 copies.
        self._exact = {
            (number, index)
            for number, group in enumerate(self.param_groups)
            for index, parameter in enumerate(group["params"])
            if parameter in exact
        }

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        # This method is private to bitsandbytes, but it is where each weight's number of bits is looked up.
        config = super().get_config(gindex, pindex, group)
        return config | {"optim_bits": 32} if (gindex, pindex) in self._exact else config
