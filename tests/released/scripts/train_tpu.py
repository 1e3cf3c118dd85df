"""Fine-tune or pretrain on TPU with JAX: GPT-2, GPT-J, GPT-NeoX or Llama on a data × model mesh.

    python train_tpu.py --config_name kogpt-j-base --tokenizer_name EleutherAI/polyglot-ko-1.3b \\
        --train_file corpus/ --output_dir runs/tpu --bf16

Run the same command on every host. With --model_name_or_path it fine-tunes. The same command
resumes a stopped run, on another mesh too.
"""

from surefit import cli

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start("train_tpu.py", __doc__)

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from surefit.data.batches import MicroBatch
from surefit.options import Options
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Run
from surefit.tpu import attention, devices, sharding
from surefit.tpu.decoder import Decoder
from surefit.tpu.sharding import Rows
from surefit.tpu.state import TrainState, make_optimizer


def train(opts: Options) -> None:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    ranks = devices.join(opts)
    job = preflight(opts, ranks, jax.device_count())

    # Model. Weights are float32 and sharded along both axes; XLA derives the communication from that.
    mesh = sharding.make_mesh(job)
    length = sharding.row_length(job)
    weights = sharding.load_weights(job, mesh)
    kernel = attention.choose(job, mesh, length)
    settings = (opts.arithmetic, kernel, opts.gradient_checkpointing, mesh)
    graph = nnx.graphdef(Decoder(job.training_config(), weights, *settings))

    def model(weights: dict[str, Array]) -> Decoder:
        return nnx.merge(graph, {"weights": weights})

    # Optimizer
    optimizer = make_optimizer(opts)
    weight_layout = sharding.like_weights(weights, weights, mesh)
    moment_layout = sharding.like_weights(jax.eval_shape(optimizer.init, weights), weights, mesh)
    state = TrainState(job, weights, jax.jit(optimizer.init, out_shardings=moment_layout)(weights))
    del weights

    # Every step has the same shapes and shardings, so this compiles once.
    @partial(jax.jit, donate_argnums=(0, 1), out_shardings=(weight_layout, moment_layout, None, None))
    def update(weights: Any, moments: Any, batches: Rows, targets: Array, rate: Array, seed: Array) -> tuple:
        def loss_of(weights: Any, batch: Rows, key: Array) -> Array:
            # Divided by the whole step's targets, so that how a step is split does not matter.
            return model(weights).summed_loss(*batch, key) / targets

        def accumulate(totals: Any, micro: tuple[Rows, Array]) -> tuple[Any, None]:
            loss, gradients = jax.value_and_grad(loss_of)(weights, *micro)
            gradients = jax.lax.with_sharding_constraint(gradients, weight_layout)
            return jax.tree.map(jnp.add, totals, (loss, gradients)), None

        keys = jax.random.split(jax.random.key(seed), opts.gradient_accumulation_steps)
        zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, weights))
        (step_loss, gradients), _ = jax.lax.scan(accumulate, zeros, (batches, keys))

        grad_norm = optax.tree.norm(gradients)
        clip = jnp.minimum(1, (opts.max_grad_norm or jnp.inf) / (grad_norm + 1e-6))
        direction, moments = optimizer.update(optax.tree.scale(clip, gradients), moments, weights)
        return optax.tree.add_scale(weights, -rate, direction), moments, step_loss, grad_norm

    def train_step(step: int) -> tuple[float, float]:
        shape = (opts.gradient_accumulation_steps, opts.per_device_train_batch_size, length)
        batches = sharding.feed(mesh, shape, partial(job.micro_batches, step))
        targets = max(1.0, float(job.train.sequence_targets[job.sequences(step)].sum()))
        state.weights, state.moments, loss, grad_norm = update(
            state.weights, state.moments, batches, targets, job.learning_rate(step), job.step_seed(step) >> 1
        )
        return float(loss), float(grad_norm)

    # Evaluation and samples
    @jax.jit
    def batch_loss(weights: Any, batches: Rows) -> Array:
        return model(weights).summed_loss(*(array[0] for array in batches))

    @jax.jit
    def best_token(weights: Any, batches: Rows, last: Array) -> Array:
        decoder = model(weights)
        return decoder.logits(decoder(batches.ids[0], batches.positions[0])[0, last]).argmax()

    def eval_loss(micro_batches: Iterable[MicroBatch]) -> float:
        shape = (1, opts.per_device_eval_batch_size, length)
        return sum(
            float(batch_loss(state.weights, rows)) for rows in sharding.spread(mesh, shape, micro_batches)
        )

    def next_token(ids: list[int]) -> int:
        (rows,) = sharding.spread(mesh, (1, 1, job.block_size), [MicroBatch.of_prompt(ids)])
        return int(best_token(state.weights, rows, len(ids) - 1))

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            run.log_evaluation(eval_loss(job.eval_batches()))
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    check_loaded_model(job, lambda micro: eval_loss([micro]))
    with Run(job, state) as run:
        evaluate(run)
        for step in run.steps():
            loss, grad_norm = train_step(step)
            run.log_step(step, loss, grad_norm, job.learning_rate(step))
            evaluate(run)
            if run.should_save:
                run.save()
        run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)
