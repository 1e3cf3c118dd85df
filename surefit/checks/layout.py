"""Checks of how the model is spread over devices."""

from collections.abc import Iterator

from surefit import pipeline
from surefit.architectures import plans
from surefit.architectures.families import family_of, is_native, key_value_heads, layer_configs, mlp_size
from surefit.base import cluster
from surefit.base.errors import Finding, UserError, first_line
from surefit.job import Job


def _error(message: str, fix: str) -> Finding:
    return Finding("parallel-layout", "error", message, fix)


def parallel_layout(job: Job) -> Iterator[Finding]:
    opts, config = job.opts, job.config
    # Live ranks have found their GPUs, and a plan is for machines that are not here.
    if opts.layout.starts_ranks and job.gpu_memory is None and not cluster.is_rank():
        try:
            cluster.check_ranks(job.devices // opts.machines)
        except UserError as error:
            yield error.finding()
    if not opts.layout.splits_model:
        return
    if reason := why_not_split(job):
        yield plans.refusal(f"{opts.script} cannot split this {config.model_type}: {reason}").finding()
        return
    if opts.layout.splits == "layers":
        if job.devices > (layers := job.sizes.num_hidden_layers):
            sizes = ", ".join(map(str, range(1, layers + 1)))
            yield _error(
                f"{job.devices} stages are more than the model's {layers} layers",
                f"--nproc_per_node can be {sizes}",
            )
        elif opts.gradient_accumulation_steps < job.devices:
            message = (
                f"{opts.gradient_accumulation_steps} micro-batches keep {job.devices} stages mostly idle"
            )
            fix = f"--gradient_accumulation_steps {4 * job.devices} or more, with a smaller batch"
            yield Finding("parallel-layout", "note", message, fix)
    else:
        yield from _tensor_parallel_size(job)
    if opts.layout.on_jax:
        from surefit.tpu.features import unsupported

        for feature in unsupported(job.sizes):
            yield _error(f"the JAX decoder does not implement {feature}", "use one of the torch scripts")


def why_not_split(job: Job) -> str | None:
    layout = job.opts.layout
    if layout.on_jax:
        from surefit.tpu.features import DECODERS

        is_known = job.sizes.model_type in DECODERS and is_native(job.config)
        return None if is_known else f"the JAX decoder implements {', '.join(DECODERS)}"
    if job.verdict.reason:
        return f"it needs the plain path, because {job.verdict.reason}"
    if layout.splits == "layers":
        return None if family_of(job.config) else pipeline.why_not_in_stages(job.skeleton)
    return plans.why_no_plan(job.skeleton)


def _tensor_parallel_size(job: Job) -> Iterator[Finding]:
    config, size = min(layer_configs(job.sizes), key=key_value_heads), job.model_parallel
    divided = {
        "attention heads": config.num_attention_heads,
        "key/value heads": key_value_heads(config),
        "MLP units": mlp_size(config),
    }
    working = [
        n for n in range(1, config.num_attention_heads + 1) if not any(v % n for v in divided.values())
    ]
    if uneven := [
        f"{count} {name}" for name, count in (divided | {"devices": job.devices}).items() if count % size
    ]:
        here = [n for n in working if job.devices % n == 0]
        yield _error(
            f"a tensor-parallel size of {size} does not divide the {' or the '.join(uneven)}",
            f"--tensor_parallel_size can be {', '.join(map(str, here))} on {job.devices} devices; "
            f"this model allows {', '.join(map(str, working))}",
        )


def deepspeed_config(job: Job) -> Iterator[Finding]:
    if not job.zero:
        return
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from pydantic import ValidationError

    yield from job.zero.findings
    blocks = {
        "zero_optimization": DeepSpeedZeroConfig,
        "fp16": DeepSpeedFP16Config,
        "bf16": DeepSpeedBF16Config,
    }
    for name, schema in blocks.items():
        try:
            schema(**job.zero.json.get(name, {}))
            continue
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, (name, *each['loc'])))}: {each['msg']}" for each in error.errors()
            ]
        except (AssertionError, ValueError) as error:
            problems = [f"{name}: {first_line(error)}"]
        message = f"{job.zero.name}: DeepSpeed refuses {'; '.join(problems)}"
        yield Finding(
            "deepspeed-config", "error", message, "correct the spelling or the value, or remove the key"
        )


def is_possible(job: Job) -> bool:
    """For plans, which are made for cards that need not be here."""
    findings = [*parallel_layout(job), *(job.zero.findings if job.zero else ())]
    return not any(finding.severity == "error" for finding in findings)
