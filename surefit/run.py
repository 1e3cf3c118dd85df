"""A run in progress: what is due at each step, and how it is logged, saved, stopped and finished."""

import math
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, Protocol

from surefit.base import console, launch, signals, storage
from surefit.base.errors import Diverged, Finished, Stopped, UserError, collapsed_loss_scale
from surefit.data.batches import Split
from surefit.generation.in_training import SAMPLE_TOKENS
from surefit.job import Job
from surefit.options import OptionsT, criterion_of
from surefit.output import card, outcome, schedulers, upload
from surefit.output.export import WriteFailed, on_disk
from surefit.output.history import History, described
from surefit.output.identity import validation_hash
from surefit.output.monitor import Monitor, Result
from surefit.output.store import Store
from surefit.output.sweeping import SweepTrial
from surefit.planning import speed
from surefit.record import MANIFEST

MOST_OVERFLOWS = 50  # in a row; by then a dynamic loss scale has long reached its floor
_NEEDED = ("loss", "grad_norm", "learning_rate")  # a script must log these
_SECONDS = "seconds of a step"
_OURS = ("step", "tokens", "tokens_per_second", "eval_loss", "perplexity")  # a script must not log these


def or_earlier_result(train: Callable[[OptionsT], Result]) -> Callable[[OptionsT], Result]:
    """For a script's `train`: if `preflight` finds the run finished, return its result and load nothing."""

    @wraps(train)
    def wrapped(opts: OptionsT) -> Result:
        try:
            return train(opts)
        except Finished as finished:
            return finished.args[0]
        except KeyboardInterrupt as stop:  # a notebook keeps the traceback, whose frames hold the model
            traceback.clear_frames(stop.__traceback__)
            raise

    return wrapped


class Savable(Protocol):
    def save(self, folder: Path) -> dict[str, Any]: ...
    def load(self, folder: Path, manifest: dict[str, Any]) -> None: ...
    def export(self, folder: Path) -> None: ...


class Run:
    """A context manager. Entering claims the output folder, and loads the newest checkpoint that is whole.

    Every rank makes the same calls; only rank 0 prints and logs.
    """

    def __init__(self, job: Job, state: Savable) -> None:
        self.job = job
        self.state = state
        self.ranks = job.ranks
        self._optimizers = getattr(state, "optimizers", [])  # a JAX state has no torch optimizers
        self.monitor: Monitor | None = None
        self.step = 0  # the last step that has finished
        self.stop_signal = 0  # the signal that all ranks have agreed to stop on
        self.history = History(None, validation_hash(job.validation), job.opts.criterion)
        self._of_step: dict[str, float] = {}  # the script's own numbers, of the last step
        self._of_evaluation: dict[str, float] = {}  # the script's own numbers, of the last evaluation
        self._store = Store(job)
        self._stop_request = signals.StopRequest(speaks=self.ranks.first)
        self._saved = 0  # the step of the last checkpoint
        self._overflows = 0  # consecutive steps whose gradient overflowed
        # The step at which this run starts or resumes, if that step's evaluation is known already.
        self._evaluated_earlier: int | None = None
        self._resumed_from: Path | None = None
        self._peak_rate = speed.peak_tokens_per_second(job) if self.ranks.first else None
        self._last_save_time = time.monotonic()
        self._save_is_overdue = False  # by --save_minutes on rank 0's clock, since clocks differ
        self._is_exporting = False  # from then on, the weights may not be those of the last step
        self._cleanup = ExitStack()
        self._trial = (
            SweepTrial(job) if os.environ.get(launch.SWEEP) else None
        )  # what sweep.py asks of this run

    @property
    def folder(self) -> Path:
        return self.job.output_dir

    def _keep_folder(self) -> None:
        if self.monitor and self._store.keep_folder():
            self.monitor.rewrite()

    def __enter__(self) -> "Run":
        if check := getattr(self.state, "check", None):  # a script's own kind of state may have none
            check()
        if self.job.opts.push_to_hub:
            self.ranks.on_first(lambda: upload.repository(*upload.wanted(self.job.opts), creates=True))
        with self._cleanup as cleanup:
            if resume := self._store.take(cleanup):
                manifest = storage.read_json(resume / MANIFEST)
                self.state.load(resume, manifest)
                self._resumed_from = resume
                self.step = self._saved = manifest["step"]
                self.history = History(
                    manifest.get("history"), self.history.validation, self.job.opts.criterion
                )
                self.say(f"resuming from {resume}, after step {self.step}")
                if not self.history.is_comparable:
                    self.say("the validation data has changed, so earlier evaluations no longer count")
            if self.ranks.first:
                self.monitor = Monitor(self.job, self.step, self._store.record)
            logged = self.monitor.rows if self.monitor else []
            of_step: dict[str, Any] = {}
            for row in logged:
                if row["step"] == self.step:
                    of_step |= row
            of_step = self.ranks.gather(of_step)[0]  # only rank 0 has the log
            if "eval_loss" in of_step and self.history.is_comparable:
                # A resumed run may have evaluated this step after its checkpoint was written.
                numbers = {name: value for name, value in of_step.items() if name not in (*_NEEDED, *_OURS)}
                numbers |= self.history.numbers.get(self.step, {})
                self.history.note_evaluation(self.step, of_step["eval_loss"], numbers)
                self._evaluated_earlier = self.step
            if (
                self._trial and self._trial.start and not self.step
            ):  # another run has scored the starting model
                self.log_held_out(self._trial.start["loss"], self._trial.start["numbers"])
                self._evaluated_earlier = 0
            self._stop_request.listen(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, _kind: type | None, error: BaseException | None, _traceback: Any) -> None:
        self.job.initial_loss = None  # release the model, since caches may keep the job alive
        with self._cleanup:
            self._save_after(error, "metric")
            if self.monitor:
                has_failed = error is not None and not isinstance(error, Finished)
                self.monitor.close(exit_code=1 if has_failed else 0)
        if self._trial and isinstance(error, Diverged):  # in a sweep, divergence is a result, not an error
            self.say(error.message)
            self._trial.report_divergence(self.history)
            raise Finished(Result.of(self.folder))

    def _save_for_sweep(self) -> None:
        if self.history.held_out.get(self.step) == math.inf:
            raise Diverged(f"the held-out loss of step {self.step} is not finite")
        if self._saved != self.step:
            self.save()
        if self._saved != self.step:
            raise WriteFailed(f"the sweep needs a checkpoint of step {self.step}, which could not be saved")

    def say(self, text: str) -> None:
        if self.ranks.first:
            console.say(text)

    def steps(self) -> Iterator[int]:
        """The steps that are left. After a signal, `Stopped` is raised once the current one is saved."""
        if self._resumed_from:  # only now, since a script may make its scheduler after entering the run
            schedulers.restore(self._resumed_from, self._optimizers)
            self._resumed_from = None
        for step in range(self.step + 1, self.job.steps + 1):
            if self._is_out_of_patience:
                waited = console.counted(self.history.evaluations_since_best, "evaluation")
                name = described(self.job.opts.criterion.name)
                self.say(f"stopping early after step {self.step}: {name} has not improved in {waited}")
                return
            if self._trial and step > self._trial.last_step:
                self._save_for_sweep()
                self._trial.report(self.history, self.step)
                raise Finished(Result.of(self.folder))
            self._started = time.perf_counter()
            yield step
            if self.stop_signal:
                self._stop()

    @property
    def _is_out_of_patience(self) -> bool:
        return self.history.evaluations_since_best >= (self.job.opts.early_stopping_patience or math.inf)

    def _stop(self) -> None:
        if self._saved != self.step:
            raise WriteFailed(f"stopped after step {self.step}, which could not be saved")
        flag = " without --overwrite_output_dir" if self.job.opts.overwrite_output_dir else ""
        self.say(f"stopped after step {self.step}; the same command{flag} goes on")
        self.ranks.wait()  # a launcher ends all ranks when the first one exits
        raise Stopped(self.stop_signal)

    def _is_time(self, strategy: str, interval: float) -> bool:
        every = self.job.interval(strategy, interval)
        return every is not None and (self.step % every == 0 or self.step == self.job.steps)

    @property
    def _is_eval_time(self) -> bool:
        opts = self.job.opts
        is_start_or_end = self.step in (0, self.job.steps, self._trial and self._trial.last_step)
        return is_start_or_end or self._is_time(opts.eval_strategy, opts.eval_steps or opts.logging_steps)

    @property
    def should_evaluate(self) -> bool:
        """A run that is stopping skips the evaluation to save sooner, and evaluates when it resumes."""
        is_new = self.step != self._evaluated_earlier and not self.stop_signal
        return self.job.validation is not None and self._is_eval_time and is_new

    @property
    def should_save(self) -> bool:
        is_best = self.job.opts.load_best_model_at_end and self.history.best == self.step
        return is_best or self._is_save_time

    @property
    def _is_save_time(self) -> bool:
        opts = self.job.opts
        is_last = self._is_out_of_patience and opts.save_strategy != "no"
        is_time = self._is_time(opts.save_strategy, opts.save_steps)
        return bool(self.stop_signal) or self._save_is_overdue or is_time or is_last

    @property
    def should_sample(self) -> bool:
        if not self.job.opts.sample_prompt or self.stop_signal:
            return False
        return self._is_eval_time or self.should_save

    def log(self, step: int, metrics: Mapping[str, Any], tokens: int | None = None) -> None:
        """Record a step, or end the run if it has diverged, before anything of that step is saved.

        `metrics` holds `loss`, `grad_norm`, `learning_rate`, any `loss_scale`, and any other numbers.
        `tokens` is the step's token count, if the step trained on other tokens than the data's.
        """
        extra = _numbers(metrics)
        lacking = [name for name in _NEEDED if name not in extra]
        if lacking:
            raise UserError(
                f"run.log was given no {lacking[0]!r}", f"keep {', '.join(_NEEDED)} in the metrics"
            )
        loss, grad_norm, rate = (extra.pop(name) for name in _NEEDED)
        loss_scale = extra.pop("loss_scale", 1.0)
        job, opts = self.job, self.job.opts
        seconds = time.perf_counter() - self._started
        self._refuse_divergence(step, loss, grad_norm, loss_scale)
        self.step = step
        self._of_step = extra
        if step == 1 and self.history.held_out:
            self._require_criterion()
        self._agree_on_stopping()
        if not self.monitor:
            return
        self._keep_folder()
        left = self.monitor.advance(step, seconds)
        tokens = tokens or int(job.train.sequence_lengths[job.sequences(step)].sum())
        ours = {"loss": loss, "grad_norm": grad_norm, "tokens": tokens, _SECONDS: seconds}
        self.history.note_step(ours | extra)
        is_first = step == 1 and opts.logging_first_step
        if is_first or self._is_time(opts.logging_strategy, opts.logging_steps):
            means = ours | extra | self.history.take_means()  # a number that was never finite has no mean
            loss, grad_norm, tokens_per_step, seconds = (means.pop(name) for name in ours)
            row = {"step": step, "loss": loss, "grad_norm": grad_norm, "learning_rate": rate}
            row |= {"tokens": round(tokens_per_step), "tokens_per_second": tokens_per_step / seconds}
            if opts.fp16:
                row["loss_scale"] = loss_scale
            if self._peak_rate:
                row["mfu"] = tokens_per_step / seconds / self._peak_rate
            self.monitor.log_step(row, means, left)

    def _require_criterion(self) -> None:
        name = self.job.opts.criterion.name
        known = {"loss", "perplexity", *self._of_step, *self._of_evaluation}
        if not {name, f"eval_{name}"} & known:
            message = f"--metric_for_best_model {name}: the run logs no such number"
            raise UserError(message, f"choose one of {', '.join(sorted(known))}, or a score of --metric")

    def _refuse_divergence(self, step: int, loss: float, grad_norm: float, loss_scale: float) -> None:
        fp16 = self.job.opts.fp16
        if not math.isfinite(loss) or not (fp16 or math.isfinite(grad_norm)):
            kept = "nothing of this step was saved, and earlier checkpoints are kept"
            fix = "lower --learning_rate"
            if fp16:
                fix += ", or use --bf16 in place of --fp16"
            raise Diverged(f"step {step} diverged (loss {loss}, gradient norm {grad_norm}); {kept}", fix)
        self._overflows = 0 if math.isfinite(grad_norm) else self._overflows + 1
        if self._overflows and (loss_scale <= 1 or self._overflows >= MOST_OVERFLOWS):
            raise collapsed_loss_scale(loss_scale)

    def _agree_on_stopping(self) -> None:
        own = [self._stop_request.received, time.monotonic() - self._last_save_time]
        received, waited = zip(*self.ranks.gather(own), strict=True)
        self.stop_signal = max(received)
        self._save_is_overdue = waited[0] >= 60 * (self.job.opts.save_minutes or math.inf)

    def log_evaluation(
        self, summed_loss: float | list[float], extra: Mapping[str, Any] | None = None
    ) -> None:
        """Record an evaluation. `extra` is logged as it is.

        `summed_loss` is the sum over the validation data, or a list with the sum over each of `job.held_out`.
        """
        job = self.job
        numbers = _numbers(extra or {})
        assert job.validation is not None
        if isinstance(summed_loss, list):
            names = [source.name for source in job.sources if source.validation is not None]
            for name, source, own in zip(names, job.held_out, summed_loss, strict=False):
                if job.opts.mix and not job.opts.validation_file:
                    numbers[f"eval_{name}_loss"] = _per_target(own, source)
            summed_loss = sum(summed_loss)
        self.log_held_out(_per_target(summed_loss, job.validation), numbers)

    def log_held_out(self, loss: float, extra: Mapping[str, Any] | None = None) -> None:
        """Record an evaluation whose loss is a mean already, for a task that averages in its own way."""
        job = self.job
        numbers = _numbers(extra or {})
        lacking = [each for each in job.opts.metric if f"eval_{criterion_of(each).name}" not in numbers]
        if lacking:
            raise UserError(f"this script does not compute --metric {lacking[0]}", "drop the flag")
        self._of_evaluation = numbers
        if self._of_step:
            self._require_criterion()
        # Every rank takes rank 0's numbers, since all must agree on the best step.
        agreed = self.ranks.gather([loss, self._of_step | numbers])[0]
        self.history.note_evaluation(self.step, *agreed)
        if self._trial:
            self.history.parts[str(self.step)] = dict(job.scores_by_part)
        if self.monitor:
            self.monitor.log_evaluation(self.step, loss, numbers)

    def log_samples(self, next_token: Callable[[list[int]], int]) -> None:
        """Answer --sample_prompt a token at a time, for a sharded model that the sampler cannot run."""
        template = self.job.serving
        window = self.job.block_size - 1
        answers: list[str] = []
        for prompt in self.job.opts.sample_prompt:
            ids = template.prompt_ids(prompt)
            answer: list[int] = []
            while len(answer) < SAMPLE_TOKENS:
                answer.append(next_token((ids + answer)[-window:]))
                if answer[-1] in template.stop_ids:
                    break
            if answer[-1] in template.stop_ids:
                answers.append(template.decode(answer[:-1]).strip())
            else:
                answers.append(template.decode(answer).strip() + " […]")
        self.show_samples(answers)

    def show_samples(self, answers: list[str]) -> None:
        for prompt, answer in zip(self.job.opts.sample_prompt, answers, strict=True):
            self.say(f"step {self.step}  sample: {prompt} → {answer}")

    def save(self) -> None:
        self._keep_folder()
        name = f"checkpoint-{self.step}"
        # A checkpoint that the save schedule did not ask for is deleted at the next save, unless it is best.
        only_as_best = bool(self.should_save or self._trial) and not self._is_save_time
        ours = {"step": self.step, "history": self.history.as_saved(), "only_as_best": only_as_best}
        ranking = self.history.ranking if self.job.opts.keeps_best else []
        try:
            with self._store.writing(name) as partial:
                on_disk(self.ranks, lambda: schedulers.save(partial, self._optimizers))
                manifest = self.state.save(partial) | ours
                on_disk(self.ranks, lambda: self._store.commit_checkpoint(partial, manifest, ranking))
        except WriteFailed as failure:
            if self.monitor:
                console.warn(f"{name} could not be written ({failure.message}); earlier checkpoints are kept")
            return
        finally:
            self._last_save_time = time.monotonic()
        self._saved = self.step
        if self.monitor:
            console.say(f"saved {self.folder / name}")
            self.monitor.plot()

    @contextmanager
    def saving_on_error(self, check: str) -> Iterator[None]:
        """Save a checkpoint if this check raises. All ranks must raise together, between two updates."""
        try:
            yield
        except UserError as error:
            self._save_after(error, check)
            raise

    def _save_after(self, error: BaseException | None, check: str) -> None:
        is_of_the_check = isinstance(error, UserError) and error.check == check
        if is_of_the_check and self._saved != self.step and not self._is_exporting:
            self.save()

    def finish(self, held_out_loss: Callable[[], float] | None = None) -> Result:
        """Export the model. A task gives its `held_out_loss`, by which a 16-bit export is measured again."""
        self._keep_folder()
        if self.monitor:
            self.monitor.plot()
        if self._trial:
            self._save_for_sweep()
        self._is_exporting = True
        exported = self._load_best() if self.job.opts.load_best_model_at_end else self.step
        if self._trial:
            by_part = self._trial.loss_by_part(held_out_loss or self._held_out_loss)
            self._trial.report(self.history, exported, by_part)
            raise Finished(Result.of(self.folder))
        rows = self.monitor.rows if self.monitor else []
        try:
            with self._store.writing("export") as partial:
                self.state.export(partial)
                own_loss = self._loss_once_rounded(partial, held_out_loss)

                def write_card() -> None:
                    earlier = self._store.describe_export(partial)
                    card.write(partial, self.job, exported, self.history, rows, own_loss, earlier)

                on_disk(self.ranks, write_card)
                on_disk(self.ranks, lambda: self._store.commit_export(partial))
        except UserError as error:
            if exported == self.step != self._saved:
                self.save()  # so that what was trained is not lost with the export
            message = f"the model could not be written to {self.folder}: {error.message}"
            raise UserError(message, error.fix, error.check) from None
        outcome.tell(self.job, self.history, exported, own_loss)
        self.say(f"done: the model is in {self.folder}")
        if self.job.opts.push_to_hub:
            self.ranks.on_first(lambda: upload.upload(self.folder, *upload.wanted(self.job.opts)))
        return Result.of(self.folder)

    def _loss_once_rounded(self, export: Path, held_out_loss: Callable[[], float] | None) -> float | None:
        """The held-out loss of the exported files, if rounding has made them differ from what trained."""
        job, opts = self.job, self.job.opts
        is_rounded = job.export_dtype != "float32" and opts.merge_adapter and not opts.load_in_4bit
        load_export = getattr(self.state, "load_export", None)  # a script's own kind of state may have none
        if not (is_rounded and load_export and job.initial_loss and job.validation is not None):
            return None
        load_export(export)
        return (held_out_loss or self._held_out_loss)()

    def _held_out_loss(self) -> float:
        """The held-out loss of supervised tuning, as a mean over the target tokens."""
        loss, targets = 0.0, 0
        for batch in self.job.eval_batches():
            loss += self.job.initial_loss.summed_loss(batch)
            targets = batch.step_targets  # each batch carries the count for all the batches
        return loss / max(1, targets)

    def _load_best(self) -> int:
        """Go back to the best step that has a whole checkpoint, and return it."""
        for step in self.history.ranking:
            if step != self.step:
                path = self._store.whole_checkpoint(step)
                if not path:
                    continue
                self.state.load(path, storage.read_json(path / MANIFEST))
            rank = "the best" if step == self.history.best else "the best that has a checkpoint"
            name = self.history.criterion.name
            value = self.history.series(name)[step]
            self.say(f"exporting step {step}, {rank}, with a {described(name)} of {value:.4f}")
            return step
        if self.monitor:
            name = described(self.history.criterion.name)
            console.warn(f"no step has both a checkpoint and a logged {name}, so the last one is exported")
        return self.step


def _per_target(summed_loss: float, split: Split) -> float:
    return summed_loss / max(1, int(split.targets.sum()))


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        if name in _OURS:
            raise UserError(f"surefit logs {name!r} itself", "give that metric another name")
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"the metric {name!r} is not one number", "log its sum or its mean") from None
    return numbers
