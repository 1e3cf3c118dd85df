"""The checks and estimates of FSDP2."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from surefit.base import cluster
from surefit.base.errors import Finding, UsageError
from surefit.job import Job
from surefit.options import SHARDINGS, Options
from surefit.planning import activations, planner, rules, speed
from surefit.planning.cards import Card
from surefit.planning.planner import Estimate, Share
from surefit.remedies import OFFLOADING, Flags


class Rules(rules.Rules):
    def __init__(self, opts: Options, devices: int) -> None:
        super().__init__(opts, devices)
        words = opts.fsdp.split(",")
        named = [word for word in SHARDINGS if word in words]
        self.offloads = "offload" in words
        if len(named) > 1 or (named == ["no_shard"] and self.offloads):
            first, second = [*named, "offload"][:2]
            raise UsageError(f"--fsdp {first} and {second} exclude each other", "drop one of them")
        # bitsandbytes' 4-bit weights and 8-bit moments cannot be DTensors.
        needs_whole_weights = None  # the flag that does
        if opts.load_in_4bit:
            needs_whole_weights = "--load_in_4bit"
        elif opts.optim == "adamw_8bit":
            needs_whole_weights = "--optim adamw_8bit"
        if named:
            strategy = named[0]
        elif needs_whole_weights and not (self.offloads or opts.dp_shard_size):
            strategy = "no_shard"
        else:
            strategy = "full_shard"
        on_a_machine = cluster.local_size() or devices // opts.machines
        usual = {"no_shard": 1, "hybrid_shard": on_a_machine, "hybrid_shard_zero2": on_a_machine}
        self.shards = opts.dp_shard_size or usual.get(strategy, devices)  # the ranks that hold one model
        self.reshards = strategy not in ("shard_grad_op", "hybrid_shard_zero2")  # after the forward pass
        self.partitions_weights = self.rounds_weights = self.shards > 1 or self.offloads
        self.replicas = devices // self.shards

        if devices % self.shards or (strategy == "no_shard" and self.shards > 1):
            sizes = [size for size in range(1, devices + 1) if devices % size == 0 and strategy != "no_shard"]
            message = f"--dp_shard_size {self.shards} does not suit {strategy} on {devices} devices"
            raise UsageError(message, f"it can be {', '.join(map(str, sizes or [1]))}")
        if needs_whole_weights and self.partitions_weights:
            fix = "use --fsdp no_shard"
            if opts.dp_shard_size:
                fix += " without --dp_shard_size"
            raise UsageError(f"{needs_whole_weights} needs whole weights on each device", fix)
        if self.offloads and opts.optim == "adafactor":
            raise UsageError(
                "Adafactor cannot update shards on the host", "use --optim adamw_torch, or do not offload"
            )

    def describe(self) -> str | None:
        if not self.partitions_weights:
            return f"{self.replicas} replicas of the whole model" if self.replicas > 1 else None
        line = f"FSDP2: weights, gradients and optimizer state in {self.shards} shards"
        if self.replicas > 1:
            line += f", and {self.replicas} replicas of each"
        if self.offloads:
            line += "; they wait on the host"
        if not self.reshards:
            line += "; weights stay gathered for the backward pass"
        return line

    def check(self, job: Job) -> Iterator[Finding]:
        dropping = [name for name, rate in job.sizes.to_dict().items() if name.endswith("layerdrop") and rate]
        if dropping and self.shards > 1:
            message = f"with {dropping[0]}, each rank would skip other layers, and wait for the rest for ever"
            yield Finding("parallel-layout", "error", message, "set it to 0, or use --fsdp no_shard")

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        ranks = min(ranks, 2)
        return {"nproc_per_node": ranks, "dp_shard_size": min(ranks, self.shards)}, {}

    # Memory

    def state(self, job: Job, share: Share, accelerator: bool) -> tuple[Estimate, float]:
        whole, in_update = super().state(job, share, accelerator)
        if not self.partitions_weights:
            return whole, in_update
        part = 0 if self.offloads and accelerator else 1 / self.shards
        sharded = Estimate(whole.weights * part, whole.gradients * part, whole.optimizer * part)
        return sharded, in_update * part

    def moments(self, job: Job, share: Share, moments: planner.Moments) -> list[Estimate]:
        """Add what FSDP gathers, and the whole gradients that wait to be reduced."""
        if not self.partitions_weights:
            return list(moments)
        size = activations.sizes_of(job)
        outer = share.held - len(share.layers) * share.block  # the root's parameters, which stay gathered
        root = outer * size.weight
        block = share.block * size.arithmetic
        gathered_blocks = block * (2 if self.reshards else len(share.layers))  # in the backward pass
        if job.opts.lora_rank:
            root_gradients = head_gradient = 0.0
            trained_in_block = share.trained / len(share.layers)
        else:
            root_gradients = 4 * outer
            head_gradient = 4 * share.head
            trained_in_block = share.block
        # One block's gradients wait in float32 for their reduction, while the next block's form.
        reducing = trained_in_block * (size.arithmetic + 4)
        # The gradients' shards. The root's come last, unless an earlier micro-batch has left them.
        reduced = moments.at_the_update.gradients
        if not planner.accumulates(job):
            reduced -= root_gradients / self.shards
        reduced = max(0, reduced)
        gradients_in_embedding = reduced + 4 * trained_in_block + root_gradients
        if share.tied:
            gradients_in_embedding += 2 * head_gradient

        def plus(moment: Estimate, weights: float, **parts: float) -> Estimate:
            return replace(moment, weights=moment.weights + weights, **parts)

        at_the_loss, in_last_layer, in_first_layer, in_embedding, at_the_update = moments
        return [
            # As the forward pass starts, weights exist twice: FSDP gathers them, and then copies them out.
            plus(replace(at_the_loss, activations=0, loss=0), 2 * (root + block)),
            plus(at_the_loss, root + (block if self.reshards else gathered_blocks + block)),
            plus(in_last_layer, root + gathered_blocks, loss=head_gradient + reducing),
            plus(in_first_layer, root + block, gradients=reduced + head_gradient + reducing),
            plus(in_embedding, root, gradients=gradients_in_embedding),
            # While the root's gradients are reduced, they exist whole, as a flat copy, and as a shard.
            plus(in_embedding, 0, gradients=reduced + root_gradients * (2 + 1 / self.shards)),
            at_the_update,
        ]

    def gathered_to_generate(self, job: Job, share: Share) -> float:
        if not self.partitions_weights:
            return 0
        size = activations.sizes_of(job)
        in_blocks = len(share.layers) * share.block
        return in_blocks * size.arithmetic + (share.held - in_blocks) * size.weight

    def host_bytes(self, job: Job, accelerator: bool) -> float:
        if not (self.offloads and accelerator):
            return 0
        whole, _ = super().state(job, self.shares(job)[0], accelerator)
        return whole.peak / self.shards

    # Plans

    @staticmethod
    def spreads(job: Job, gpus: int, method: Flags, offloads: bool) -> Iterator[tuple[int, int, Flags]]:
        if offloads:
            yield gpus, gpus, {"fsdp": OFFLOADING["fsdp"]}
        elif gpus > 1:
            yield from ((gpus, gpus, {"fsdp": name}) for name in ("no_shard", "shard_grad_op", "full_shard"))
        elif job.opts.task:  # supervised tuning has train_single.py for that
            yield 1, 1, {}

    def updated_share(self, job: Job) -> float:
        return 1 / self.shards

    def seconds_on_links(self, job: Job, card: Card) -> float:
        """Each micro-batch gathers the weights once or twice, and reduces float32 gradients."""
        trained = planner.trainable_parameters(job)
        sent = 0.0  # bytes in a step
        if self.partitions_weights:
            gathers = 2 if self.reshards else 1
            gathered = activations.sizes_of(job).arithmetic * job.parameters * gathers
            sent += speed.micro_batches(job) * (gathered + 4 * trained)
        if self.replicas > 1:
            sent += 8 * trained / self.shards
        # Offloaded shards go over PCIe, whatever links the cards. AdamW on the host moves about 20 GB/s.
        if self.offloads:
            return job.steps * (sent / (min(card.link, 32) * 1e9) + 28 * trained / 20e9)
        return speed.seconds_in_a_ring(job, card, job.steps * sent)
