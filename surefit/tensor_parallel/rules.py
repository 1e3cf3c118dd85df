"""The checks and estimates of tensor parallelism."""

from collections.abc import Iterator
from pathlib import Path

from surefit.architectures.families import key_value_heads, layer_configs, mlp_size
from surefit.base.errors import Finding
from surefit.job import Job
from surefit.options import Options
from surefit.planning import activations, planner, rules, speed
from surefit.planning.cards import Card
from surefit.remedies import Flags
from surefit.tensor_parallel import plans


class Rules(rules.Rules):
    splits_model = True

    def __init__(self, opts: Options, devices: int) -> None:
        self.opts = opts
        self.model_parallel = opts.tensor_parallel_size or devices

    def check(self, job: Job) -> Iterator[Finding]:
        if reason := rules.why_not_split(job) or plans.why_no_plan(job.skeleton):
            yield rules.refusal(job, reason)
        else:
            yield from check_size(job)

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        ranks = min(ranks, 2)
        size = ranks if self.model_parallel % ranks == 0 else 1
        return {"nproc_per_node": ranks, "tensor_parallel_size": size}, {}

    @staticmethod
    def spreads(job: Job, gpus: int, method: Flags, offloads: bool) -> Iterator[tuple[int, int, Flags]]:
        for size in range(2, gpus + 1):
            if gpus % size == 0 and not offloads:
                yield gpus, gpus // size, {"tensor_parallel_size": size}

    def seconds_on_links(self, job: Job, card: Card) -> float:
        stream = speed.tokens_of_a_step(job) * job.sizes.hidden_size * activations.sizes_of(job).arithmetic
        sent = 2 * 4 * stream * job.sizes.num_hidden_layers  # four all-reduces in each layer
        if job.data_parallel > 1:  # the replicas add up their float32 gradients
            sent += 8 * planner.trainable_parameters(job) / self.model_parallel
        return speed.seconds_in_a_ring(job, card, job.steps * sent)


def check_size(job: Job) -> Iterator[Finding]:
    """Check that the tensor-parallel size divides the heads, the MLP and the devices."""
    config = min(layer_configs(job.sizes), key=key_value_heads)
    size = job.model_parallel
    heads = config.num_attention_heads
    divided = {
        "attention heads": heads,
        "key/value heads": key_value_heads(config),
        "MLP units": mlp_size(config),
    }
    counts = divided | {"devices": job.devices}
    if uneven := [f"{count} {name}" for name, count in counts.items() if count % size]:
        working = [n for n in range(1, heads + 1) if not any(count % n for count in divided.values())]
        here = [n for n in working if job.devices % n == 0]
        yield Finding(
            "parallel-layout",
            "error",
            f"a tensor-parallel size of {size} does not divide the {' or the '.join(uneven)}",
            f"--tensor_parallel_size can be {', '.join(map(str, here))} on {job.devices} devices; "
            f"this model allows {', '.join(map(str, working))}",
        )
