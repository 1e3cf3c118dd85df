"""The checks and estimates of DeepSpeed ZeRO."""

import json
from collections.abc import Iterator
from pathlib import Path

from surefit.base import libraries, machine
from surefit.base.errors import Finding
from surefit.job import Job
from surefit.options import Options
from surefit.planning import activations, planner, rules, speed
from surefit.planning.cards import Card
from surefit.planning.planner import Estimate, Share
from surefit.remedies import Flags
from surefit.zero import config


class Rules(rules.Rules):
    casts_model = True

    def __init__(self, opts: Options, devices: int) -> None:
        self.config = config.read(opts, devices)
        self.opts = self.config.opts
        self.model_parallel = 1
        self.scheduler = self.config.scheduler
        self.partitions_weights = self.reserves_gradients = self.config.stage == 3

    def learning_rate(self, step: int, steps: int) -> float:
        if self.scheduler:
            return self.config.learning_rate(step, steps)
        return super().learning_rate(step, steps)

    def describe(self) -> str:
        return self.config.describe()

    def flags_in_config(self) -> Flags:
        return self.config.honoured

    def check(self, job: Job) -> Iterator[Finding]:
        yield from self.config.findings

    def check_machine(self, job: Job) -> Iterator[Finding]:
        from deepspeed.accelerator import get_accelerator

        yield from self.config.refusals_of_deepspeed()
        accelerator = get_accelerator()
        flag, other = ("fp16", "bf16") if job.opts.fp16 else ("bf16", "fp16")
        if getattr(job.opts, flag) and not (job.gpu_memory or getattr(accelerator, f"is_{flag}_supported")()):
            message = f"DeepSpeed cannot run --{flag} on this {accelerator.device_name()}"
            yield Finding(
                "precision-unsupported", "error", message, f"use --{other} in place of --{flag}, or neither"
            )

    def rehearsal(self, job: Job, ranks: int, scratch: Path) -> tuple[Flags, dict[str, str]]:
        """The config's batch sizes would contradict the rehearsal's, so its other values become flags."""
        path = scratch / "zero.json"
        path.write_text(json.dumps({"zero_optimization": self.config.json.get("zero_optimization", {})}))
        own = {
            "nproc_per_node": min(ranks, 2),
            "deepspeed": path,
            "fp16": job.opts.fp16 and bool(machine.gpus()),
        }
        return self.config.honoured | own, {}

    def state(self, job: Job, share: Share, accelerator: bool) -> tuple[Estimate, float]:
        """On the CPU, what is offloaded stays in the same memory."""
        zero = self.config
        size = activations.sizes_of(job).weight  # bytes of a weight, and of a gradient
        trained = share.trained
        weights = planner.frozen_bytes(job) + size * trained if job.opts.lora_rank else size * share.held
        if zero.stage == 0:
            # In 16 bits, there are float32 master weights, and the update makes float32 gradients.
            # Before the update, several ranks reduce a flat copy of their gradients.
            master_size = 4 if size < 4 else 0
            flat_copy = size * min(trained, 5e8) if job.devices > 1 else 0
            optimizer = (planner.moment_bytes(job) + master_size) * trained
            return Estimate(weights, size * trained, optimizer), max(master_size * trained, flat_copy)

        config = zero.for_engine(job.sizes.hidden_size, job.devices)["zero_optimization"]
        bucket = size * config["reduce_bucket_size"]
        offloaded = zero.offloads("optimizer")
        own = 0 if accelerator and offloaded else trained / job.devices  # parameters whose state is here
        # The state is a master weight and two moments. Float32 gradients exist only during the update,
        # unless they are offloaded.
        if offloaded:
            optimizer = 16 * own
            in_update = 0.0
        else:
            optimizer = 12 * own
            in_update = 4 * own

        if not zero.accumulates_in_float32:
            gradients = size * (trained if zero.stage == 1 else own) + bucket
            if zero.stage == 2 and offloaded and accelerator:  # what no bucket holds waits on the device
                gradients += size * planner.trained_in_larger_tensors(job, config["reduce_bucket_size"])
        elif zero.stage == 2:
            gradients = 4 * (trained / job.devices) + bucket  # ZeRO-2 keeps this sum on the device, always
            in_update = 0.0  # and hands it to the optimizer with no copy
        else:
            gradients = 4 * own + bucket

        if offloaded and zero.stage < 3:  # staging buffers on the way to the host, and back
            optimizer += size * (2 * own + share.largest * (1 if accelerator else 2))
        if zero.stage == 3:
            if size == 4 and not offloaded:  # float32 weights need no second copy
                optimizer -= 4 * own
            # The last layers stay gathered from the forward pass into the backward pass.
            reused = min(
                config.get("stage3_max_live_parameters", 1e9),
                config.get("stage3_max_reuse_distance", 1e9) / 2,
            )
            gathered = min(weights, size * (reused + share.head))
            weights = gathered + (0 if accelerator and zero.offloads("param") else weights / job.devices)
            in_update -= gathered
        return Estimate(weights, gradients, optimizer), in_update

    def host_bytes(self, job: Job, accelerator: bool) -> float:
        zero = self.config
        size = activations.sizes_of(job).weight
        total = 0.0

        def buffer(count: float, each: int, pinned: bool) -> float:
            return rules.when_pinned(count * each) if pinned and accelerator else count * each

        if zero.offloads("optimizer"):
            own = planner.trainable_parameters(job) / job.devices
            pinned = zero.get("zero_optimization.offload_optimizer.pin_memory") is not False
            group = (zero.get("zero_optimization.sub_group_size") or 1e9) if zero.stage == 3 else own
            whole_groups, rest = divmod(own, group)
            master_weights = whole_groups * buffer(group, 4, pinned) + buffer(rest, 4, pinned)
            gradient_sum = buffer(own, 4 if zero.accumulates_in_float32 and zero.stage == 3 else size, pinned)
            staging = buffer(own, size, pinned and zero.stage < 3)
            # The master weights have gradients of their own size, and Adam has two float32 moments.
            total += 2 * master_weights + 8 * own + gradient_sum + staging
        if zero.offloads("param"):
            total += buffer(job.parameters / job.devices, size, pinned=True)
        return total

    @staticmethod
    def spreads(job: Job, gpus: int, method: Flags, offloads: bool) -> Iterator[tuple[int, int, Flags]]:
        suffix = "_offload" if offloads else ""
        configs = [f"ds_configs/zero{stage}{suffix}.json" for stage in (2, 3)]
        if (gpus > 1 or offloads) and not libraries.lacking("deepspeed"):
            for name in [None] if method.get("load_in_4bit") else configs:
                yield gpus, gpus, {"deepspeed": name}

    def updated_share(self, job: Job) -> float:
        return 1 / job.devices if self.config.stage else 1

    def seconds_on_links(self, job: Job, card: Card) -> float:
        """From stage 2, gradients are reduced after each micro-batch. Stage 3 also gathers weights twice."""
        trained = planner.trainable_parameters(job)
        per_micro_batch = 0
        if self.config.stage >= 2:
            per_micro_batch += 2 * trained
        if self.config.stage == 3:
            per_micro_batch += 4 * job.parameters
        sent = job.steps * (speed.micro_batches(job) * per_micro_batch + 4 * trained)
        if self.config.offloads("optimizer"):  # over PCIe, whatever links the cards
            return sent / (min(card.link, 32) * 1e9)
        return speed.seconds_in_a_ring(job, card, sent)
