"""Fine-tune or pretrain on TPU with JAX, on a data × model mesh: Llama, Qwen, Mistral, Gemma 3 or a GPT.

    python train_tpu.py --config_name kogpt-j-base --tokenizer_name EleutherAI/polyglot-ko-1.3b \\
        --train_file corpus/ --output_dir runs/tpu --bf16

Run the same command on every host. With --model_name_or_path it fine-tunes. The same command
resumes a stopped run, on another mesh too.

The script says how weights and batches are sharded, and XLA derives the communication. Rows are padded to one
length, so that the step compiles once. The decoder is our own, since transformers 5 has no JAX models.
"""

from dataclasses import dataclass

from surefit import cli, layouts
from surefit.options import Options


@dataclass(frozen=True)
class ScriptOptions(Options):
    """Each field that you add is a flag: `z_loss: float = 0.0` gives --z_loss."""

    layout: layouts.Layout = layouts.JAX_MESH


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    command_line = cli.start(ScriptOptions.layout, __doc__, ScriptOptions)

from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from surefit.data.batches import MicroBatch
from surefit.preflight import check_loaded_model, preflight
from surefit.run import Result, Run, or_earlier_result
from surefit.tpu import attention, devices, sharding
from surefit.tpu.decoder import Decoder
from surefit.tpu.sharding import Rows
from surefit.tpu.state import TrainState

Arrays = dict[str, Array]  # by name


def make_optimizer(opts: ScriptOptions) -> optax.GradientTransformation:
    """The direction of the update, before its rate. Matrices decay; biases and norms do not."""
    if opts.optim == "adafactor":
        factored = optax.scale_by_factored_rms(min_dim_size_to_factor=0)
        scaling = optax.chain(factored, optax.clip_by_block_rms(1.0))
    else:
        scaling = optax.scale_by_adam(opts.adam_beta1, opts.adam_beta2, opts.adam_epsilon)
    is_matrix = partial(jax.tree.map, lambda weight: weight.ndim > 1)
    return optax.chain(scaling, optax.add_decayed_weights(opts.weight_decay, is_matrix))


def objective(model: Decoder, rows: Rows, columns: Arrays, key: Array, opts: ScriptOptions) -> Arrays:
    """One micro-batch's sum of the loss, and of any other number that is to be logged."""
    # These, like the columns of --keep_column, have the shape of the labels. `key` decides the dropout.
    cross_entropy = model.token_losses(rows.ids, rows.positions, rows.labels, key)
    return {"loss": cross_entropy.sum()}


@or_earlier_result
def train(opts: ScriptOptions) -> Result:
    # Preflight and data: tokenize or open the cache, show the first batch, refuse a doomed run.
    ranks = devices.join(opts)
    job = preflight(opts, ranks, jax.device_count())
    opts = job.opts

    # Model. Weights are float32 and sharded along both axes; XLA derives the communication from that.
    mesh = sharding.make_mesh(job)
    length = sharding.row_length(job)
    weights = sharding.load_weights(job, mesh)
    kernel = attention.choose(job, mesh, length)
    settings = (opts.arithmetic, kernel, opts.gradient_checkpointing, mesh)
    graph = nnx.graphdef(Decoder(job.training_config(), weights, *settings))

    def model(weights: Arrays) -> Decoder:
        return nnx.merge(graph, {"weights": weights})

    # Optimizer. A weight may have a base rate of its own; at 0 it stays as it is.
    # Without --learning_rate, the rate is from the table in surefit/schedule.py.
    optimizer = make_optimizer(opts)
    base_rates = {name: opts.learning_rate for name in weights}
    weight_layout = sharding.like_weights(weights, weights, mesh)
    moment_layout = sharding.like_weights(jax.eval_shape(optimizer.init, weights), weights, mesh)
    state = TrainState(job, weights, jax.jit(optimizer.init, out_shardings=moment_layout)(weights))
    del weights

    # Every step has the same shapes and shardings, so this compiles once.
    @partial(jax.jit, donate_argnums=(0, 1), out_shardings=(weight_layout, moment_layout, None, None))
    def update(
        weights: Arrays, moments: optax.OptState, batches: tuple, targets: Array, factor: Array, seed: Array
    ) -> tuple:
        def share(weights: Arrays, rows: Rows, columns: Arrays, key: Array) -> tuple[Array, Arrays]:
            sums = objective(model(weights), rows, columns, key, opts)
            # Divided by the whole step's targets, so that how a step is split does not matter.
            terms = {name: value / targets for name, value in sums.items()}
            return terms["loss"], terms

        def accumulate(total: Arrays, micro: tuple) -> tuple[Arrays, Arrays]:
            gradients, terms = jax.grad(share, has_aux=True)(weights, *micro)
            gradients = jax.lax.with_sharding_constraint(gradients, weight_layout)
            return jax.tree.map(jnp.add, total, gradients), terms

        # Forward and backward
        keys = jax.random.split(jax.random.key(seed), opts.gradient_accumulation_steps)
        zeros = jax.tree.map(jnp.zeros_like, weights)
        gradients, terms = jax.lax.scan(accumulate, zeros, (*batches, keys))

        # Update
        grad_norm = optax.tree.norm(gradients)
        clip = jnp.minimum(1, (opts.max_grad_norm or jnp.inf) / (grad_norm + 1e-6))
        directions, moments = optimizer.update(optax.tree.scale(clip, gradients), moments, weights)
        weights = jax.tree.map(lambda w, d, rate: w - rate * factor * d, weights, directions, base_rates)
        return weights, moments, jax.tree.map(jnp.sum, terms), grad_norm

    # Evaluation and samples
    @jax.jit
    def batch_loss(weights: Arrays, batches: Rows) -> Array:
        return model(weights).summed_loss(*(array[0] for array in batches))

    @jax.jit
    def best_token(weights: Arrays, batches: Rows, last: Array) -> Array:
        decoder = model(weights)
        hidden = decoder(batches.ids[0], batches.positions[0])
        return decoder.logits(hidden[0, last]).argmax()

    def eval_loss(micro_batches: Iterable[MicroBatch]) -> float:
        batches = sharding.spread(mesh, (1, opts.per_device_eval_batch_size, length), micro_batches)
        return sum(float(batch_loss(state.weights, rows)) for rows in batches)

    def next_token(ids: list[int]) -> int:
        (rows,) = sharding.spread(mesh, (1, 1, job.block_size), [MicroBatch.of_prompt(ids)])
        return int(best_token(state.weights, rows, len(ids) - 1))

    def evaluate(run: Run) -> None:
        if run.should_evaluate:
            run.log_evaluation([eval_loss(job.eval_batches(source=source)) for source in job.held_out])
        if run.should_sample:
            run.log_samples(next_token)

    # The loop. `Run` resumes from the newest whole checkpoint, and stops cleanly on SIGTERM or Ctrl-C.
    shape = (opts.gradient_accumulation_steps, opts.per_device_train_batch_size, length)
    check_loaded_model(job, lambda micro: eval_loss([micro]))
    with Run(job, state) as run:
        evaluate(run)
        for step in run.steps():
            micro_batches = partial(job.micro_batches, step)  # of any data rank
            batches = sharding.feed_with_columns(mesh, shape, micro_batches, opts.keep_column)
            targets = float(job.train.step_targets(job.sequences(step)))
            seed = job.step_seed(step) >> 1  # JAX takes 31 bits
            state.weights, state.moments, totals, grad_norm = update(
                state.weights, state.moments, batches, targets, job.rate_factor(step), seed
            )

            metrics = {
                **totals,
                "grad_norm": grad_norm,
                "learning_rate": job.learning_rate(step),
            }
            run.log(step, metrics)
            evaluate(run)
            if run.should_save:
                run.save()
        return run.finish()


if __name__ == "__main__":
    cli.run(train, command_line)
