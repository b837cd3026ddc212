"""Saves and loads that fail, and storage that is damaged or shared."""

import functools
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import replace

import torch

from fabric import Fabric
from fabric.errors import CheckpointError, RankFailedError
from tests_fabric.soak.faults.kinds import kind, on_ranks, wait_until
from tests_fabric.soak.stores import CHECKPOINTS, location
from tests_fabric.soak.training import Training, are_right, parts


def kill_at_a_change(attempt, number):
    """Kill this process just before its file operation of that number on the checkpoints, counted from 0."""
    changes = itertools.count()

    def on_event(event, arguments):
        is_write = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and "w" in str(arguments[1]))
        is_new_file = event == "fcntl.flock"  # which is called once it is open, and still empty
        if (is_new_file or (is_write and CHECKPOINTS in str(arguments[:2]))) and next(changes) == number:
            attempt.struck()
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)


@on_ranks(may_end_with=[RankFailedError])
def kill_in_a_save(attempt, training):
    """Rank 0 commits and deletes. Under fsdp, another rank may die instead, as it begins to write its shards."""
    is_sharded = attempt.setting.strategy == "fsdp"
    victim = attempt.chance.choice([0, attempt.victim]) if is_sharded else 0
    if training.fabric.global_rank == victim:
        kill_at_a_change(attempt, 0 if victim else attempt.chance.randrange(30 if is_sharded else 12))
    while True:
        training.checkpoint()  # which now and then replaces the checkpoint of the same step
        training.train(1, save_every=0)


@kind
def kill_in_a_save_to_a_mount(attempt):
    attempt.setting = replace(attempt.setting, storage="mount")
    kill_in_a_save(attempt)


@kind
def kill_in_a_save_to_an_object_store(attempt):
    attempt.setting = replace(attempt.setting, storage="object store")
    kill_in_a_save(attempt)


@on_ranks(may_end_with=[CheckpointError, OSError])
def full_disk(attempt, training):
    training.checkpoint(blocking=True)  # so that no background save is under way
    training.train(1, save_every=0)
    attempt.struck()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if training.fabric.is_global_zero:
        sys.dont_write_bytecode = True  # an import would leave a truncated .pyc for good
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    training.checkpoint(blocking=True)
    training.findings.add("lost checkpoint", "a save onto a full disk has returned")


@on_ranks(may_end_with=[OSError])
def failing_logger(attempt, training):
    training.train(1, save_every=0)
    training.fabric.logger.is_full = True
    attempt.struck()
    training.findings.add("saved", training.step)  # whatever the save says of the logger, it must be there
    training.checkpoint(blocking=True)


@on_ranks()
def failing_load(attempt, training):
    class Refuses:
        refuses = False

        def state_dict(self):
            return {"step": training.step}

        def load_state_dict(self, saved):
            if self.refuses and saved["step"] != step:
                raise ZeroDivisionError

    path, state = attempt.folder / f"earlier-{attempt.number}", training.state | {"last": Refuses()}
    training.fabric.save(path, state)
    training.train(1, save_every=0)
    step, state["last"].refuses = training.step, attempt.is_victim(training)
    with suppress(ZeroDivisionError, CheckpointError):
        training.fabric.load(path, state)
        return
    attempt.struck()
    training.train(2)
    training.check_weights("after a load that failed")


@kind
def unmounted_storage(attempt):
    """The folder of checkpoints is a link to nothing. A resume must not start from the beginning."""
    link = attempt.folder / f"link-{attempt.number}"
    link.symlink_to(attempt.folder / "unmounted")

    def strike(attempt, training):
        try:
            training.fabric.resume(link, training.state)
        except CheckpointError as error:
            if "is a link to" in str(error):
                attempt.struck()
        training.train(2)

    attempt.launch(strike)


def spoil_the_newest(attempt, spoil):
    """Save twice, and call `spoil` with one file of the second checkpoint."""

    def save_twice(attempt, training):
        for _ in range(2):
            training.train(1, save_every=0)
            training.checkpoint(blocking=True)

    attempt.launch(save_twice)
    suffix = "shards" if attempt.setting.strategy == "fsdp" else "ckpt"
    file = attempt.folder / CHECKPOINTS / f"checkpoint-{attempt.findings.last_saved():08d}.{suffix}"
    if file.is_dir():
        names = ["manifest.json", *json.loads((file / "manifest.json").read_text())["files"]]
        file = attempt.chance.choice([file / name for name in names if (file / name).exists()])
    spoil(file)
    attempt.findings.add("saved", attempt.findings.last_saved() - 1)
    attempt.struck()


@kind
def damaged_checkpoint(attempt):
    def cut_or_flip(file):
        data = bytearray(file.read_bytes())
        if attempt.chance.random() < 0.5:
            del data[attempt.chance.randrange(len(data)) :]
        else:
            data[attempt.chance.randrange(len(data))] ^= 1
        file.write_bytes(data)

    spoil_the_newest(attempt, cut_or_flip)


@kind
def pipe_in_place_of_a_file(attempt):
    spoil_the_newest(attempt, lambda file: (file.unlink(), os.mkfifo(file)))


@kind
def oversized_file(attempt):
    spoil_the_newest(attempt, lambda file: os.truncate(file, 2**36))  # sparse, so it takes no room


@on_ranks()
def weights_that_turn_nan(attempt, training):
    """The loop does not notice, and saves more checkpoints than it keeps."""
    training.checkpoint(blocking=True)
    with torch.no_grad():
        next(training.model.parameters()).fill_(torch.nan)
    attempt.struck()
    for step in range(training.step + attempt.chance.randrange(2), training.step + 4):
        with suppress(CheckpointError):  # write-once storage may have this name from an earlier attempt
            training.fabric.checkpoint(training.checkpoints, training.state, step, keep=2)


@kind
def run_copied_without_its_json(attempt):
    """Neither a resume nor the saves that follow may start again over the shards, or delete them."""
    source, copy = (attempt.folder / f"{name}-{attempt.number}" for name in ("source", "copy"))

    def on_rank(fabric):
        training = Training(fabric, setting, attempt.folder)
        for step in attempt.chance.choice([(5,), (5, 6)]):
            fabric.checkpoint(source, training.state, step)
        if fabric.is_global_zero:
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("*.json"))
        fabric.barrier()
        attempt.struck()
        with suppress(CheckpointError):
            attempt.findings.add("lost checkpoint", f"resume returned {fabric.resume(copy, training.state)}")
        for step in (1, 7):
            with suppress(CheckpointError):
                fabric.checkpoint(copy, training.state, step)

    setting = replace(attempt.setting, strategy="fsdp")
    setting.fabric().launch(on_rank)
    if not all((copy / file.relative_to(source)).exists() for file in source.rglob("*.distcp")):
        attempt.findings.add("lost checkpoint", "the shards of the copy were deleted")


@kind
def kill_in_an_export(attempt):
    """The folder must then load as the export before, or as the one that was under way."""
    folder = attempt.folder / f"{CHECKPOINTS}-export-{attempt.number}"

    def export_again_and_again(attempt, training):
        for number in itertools.count():
            training.fabric.save_pretrained(folder, training.model)
            if training.fabric.is_global_zero:
                attempt.findings.add(folder.name, training.step)
                if number == 0:
                    kill_at_a_change(attempt, attempt.chance.randrange(12))
            training.train(1, save_every=0)

    attempt.setting = replace(attempt.setting, storage="disk")
    with suppress(RankFailedError):
        attempt.launch(export_again_and_again)
    model, step = parts()[0], int(attempt.findings.read(folder.name)[-1])
    try:
        Fabric(accelerator="cpu").load_raw(folder, model)
    except CheckpointError as error:
        attempt.findings.add("lost checkpoint", repr(error))
        return
    if not (are_right(model.state_dict(), step) or are_right(model.state_dict(), step + 1)):
        attempt.findings.add("wrong weights", "in an export")


@kind
def two_jobs_in_one_folder(attempt):
    """Both save to one path at once. One may be killed meanwhile."""
    path = attempt.folder / f"{CHECKPOINTS}-contested-{attempt.number}"
    setting = replace(attempt.setting, strategy=attempt.chance.choice(["fsdp", "fsdp", "ddp"]), ranks=2)
    fatal_change = attempt.chance.randrange(40)

    def save_again_and_again(fabric, job):
        training = Training(fabric, setting, attempt.folder)
        training.train(job, save_every=0)
        save = functools.partial(fabric.save, location(path, setting.storage), {"model": training.model, "step": job})
        if job == 1:
            save()  # so that there is a checkpoint to lose
        if fabric.is_global_zero:
            attempt.findings.add(path.name, "ready")
            if job == 2:
                kill_at_a_change(attempt, fatal_change)
        wait_until(lambda: len(attempt.findings.read(path.name)) >= 2)
        attempt.struck()
        for _ in range(3):
            with suppress(CheckpointError):
                save()

    def run(job):
        with suppress(RankFailedError):
            setting.fabric().launch(save_again_and_again, job)

    context = multiprocessing.get_context("fork")
    jobs = [context.Process(target=run, args=(job,)) for job in (1, 2)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0]
    try:
        saved = Fabric(accelerator="cpu").load(path)
    except CheckpointError as error:
        attempt.findings.add("lost checkpoint", repr(error))
        return
    if not are_right(saved["model"], saved["step"]):
        attempt.findings.add("wrong weights", "the two jobs' files are mixed")
