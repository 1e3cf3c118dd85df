"""Run the checks of diagnose.py at the start of a trainer, and refuse the run on any error."""

import gc
import os
import socket
import sys
from collections.abc import Callable

from filelock import FileLock
from transformers import PreTrainedModel

from surefit import checks, from_python
from surefit.architectures import hub, lora
from surefit.base import console, storage
from surefit.base.errors import Finding, Finished, UserError, bad_data
from surefit.base.ranks import ALONE, Ranks
from surefit.checks import display
from surefit.checks.findings import Report
from surefit.checks.model import NOT_DOWNLOADED
from surefit.checks.probe import Probe, require_forward
from surefit.data.batches import MicroBatch
from surefit.fast_path import Verdict
from surefit.job import REHEARSING, Job
from surefit.kernels import loss
from surefit.options import OptionsT
from surefit.output import folder, upload
from surefit.output.monitor import Result
from surefit.output.outcome import InitialLoss
from surefit.planning import sizing


def preflight(opts: OptionsT, ranks: Ranks = ALONE, devices: int | None = None) -> Job[OptionsT]:
    """Read the data and run the checks that need no weights. Raises `Finished` if the run is over already."""
    if not opts.given:  # the options were made in Python, not from a command line
        opts = from_python.as_flags(opts, sys._getframe(1).f_globals.get("__file__", ""))
        gc.collect()  # free the model of an earlier call, which may fill the GPU
    # A rehearsal starts its second run early, to import its libraries. That run waits here for its turn.
    if REHEARSING in os.environ:
        with FileLock(os.environ[REHEARSING]):
            pass
    job = Job(opts, ranks, devices)
    checks.require_known_ids(job)
    if not _is_shared(hub.commits(), ranks):
        fix = "run the same command again, or name one commit with --model_revision"
        raise UserError("the ranks of this run found different commits of a Hub model", fix)
    job.load_data()
    if not _is_shared([cache.key for cache in job.caches], ranks):
        raise bad_data(
            "the machines of this run hold different data or tokenizers", "give them the same files"
        )
    sizing.fit_block_size(job)
    # The rank that found a cache out of date is the one that knows what changed.
    notes = ranks.gather([list(vars(note).values()) for note in job.notes])
    job.notes = list(dict.fromkeys(Finding(*note) for own in notes for note in own))

    def examine() -> bool:
        """Run the checks and show their findings. Returns whether the run is already finished."""
        output = folder.OutputFolder(job)
        if output.decision == "finished":
            output.check()
            console.show_findings(output.change_of_script())
            console.say(f"this run is finished: the model is in {job.output_dir}")
            if opts.push_to_hub:
                upload.upload(job.output_dir, *upload.wanted(opts))
            return True
        report = checks.before_loading(job)
        if line := job.rules.describe():
            console.say(line)
        console.say(display.summary(job))
        display.show_first_batch(job)
        _judge(job, report)
        # Some checks need the weight files, which are downloaded only once the other checks have passed.
        waiting = [skip["id"] for skip in report.skipped if skip["reason"] == NOT_DOWNLOADED]
        if waiting:
            job.require_weight_files()
            _judge(job, checks.before_loading(job, waiting))
        return False

    if ranks.on_first(examine):
        raise Finished(Result.of(job.output_dir))
    if ranks.size > 1:
        ranks.on_each(lambda: _download(job))
    job.follow_weight_files()
    job.verdict = Verdict._make(ranks.on_first(lambda: list(job.verdict)))
    return job


def _is_shared(value: object, ranks: Ranks) -> bool:
    return len({*ranks.gather(storage.hash_value(value))}) == 1


def _download(job: Job) -> None:
    """Download the weights on every machine now, while ranks can still wait hours for each other.

    The Hub's lock lets only one rank of each machine do the work.
    """
    if "missing-weights" not in job.opts.ignore_check:
        try:
            job.require_weight_files()
        except UserError as error:
            raise UserError(f"on {socket.gethostname()}: {error.message}", error.fix, error.check) from None


def check_loaded_model(
    job: Job,
    summed_loss: Callable[[MicroBatch], float],
    model: PreTrainedModel = None,
    *others: PreTrainedModel,
) -> None:
    """Check the model's losses before the first update. Every rank calls this: a loss may need them all."""
    job.ranks.wait()  # a rank may load from a slow disk, and NCCL would time out after ten minutes
    if model is not None:
        if job.rules.splits_model and not job.rules.splits_layers and lora.has_adapter(model):
            fix = "use train_single.py or train_fsdp.py"
            raise UserError("an adapter cannot train on sharded layers", fix)
        loss.tune(model.get_output_embeddings(), job.sizing.loss_chunk, job.opts.torch_compile)
    loaded = Probe(job, summed_loss, model, others)
    require_forward(loaded)
    report = checks.after_loading(loaded)
    if len(job.tokenizer) != job.tokenized_with:
        message = "the script added tokens after the data was tokenized, so the data holds none of them"
        fix = "save that tokenizer, and pass it as --tokenizer_name, with --ignore_check vocab-mismatch"
        report.add(Report([Finding("stale-cache", "warning", message, fix)]))
    job.ranks.on_first(lambda: _judge(job, report))
    job.initial_loss = InitialLoss.take(job, summed_loss)


def _judge(job: Job, report: Report) -> None:
    """Show a report's findings, and refuse the run if any of them is an error."""
    errors = report.errors
    console.show_findings(console.without_repeats(each for each in report.findings if each not in errors))
    report.show_skipped()
    if errors:
        listed = "\n".join(console.describe(error).plain for error in errors)
        flags = " ".join(f"--ignore_check {name}" for name in dict.fromkeys(error.id for error in errors))
        is_binding = any(error.id in checks.NOT_IGNORABLE for error in errors)
        override = "" if is_binding else f"\nTo train all the same, add {flags}"
        raise UserError(f"the run was refused\n{listed}{override}")
