"""`treadle study`."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from treadle.cli.output import JsonFlag, show
from treadle.cli.plugin_flag import PluginFlag
from treadle.cli.slurm_options import NO_SLURM, SlurmFlags, TrialNprocFlag, submit_and_show
from treadle.errors import EXIT_FAILED, InputError
from treadle.hub import is_hub_id
from treadle.launch.frozen_code import frozen_plugin_flags
from treadle.launch.slurm.job import Job, job_folder
from treadle.launch.slurm.options import SlurmOptions
from treadle.plugins.registry import load_plugins
from treadle.sections.fields import parse_count
from treadle.study.methods import Method

if TYPE_CHECKING:
    from treadle.study.study import Settings


def study(
    model: str,
    /,
    *documents: str,
    out: Path,
    method: Annotated[tuple[Method, ...], Parameter(negative="")] = ("active",),
    tokens: str | None = None,
    quiz: Path | None = None,
    general: Path | None = None,
    write_only: Annotated[bool, Parameter(negative="")] = False,
    writer: str | None = None,
    writer_model: str | None = None,
    prompts: Path | None = None,
    max_tokens: int = 1024,
    temperature: float = 0.7,
    concurrency: int | None = None,
    timeout: float | None = None,
    shard: str | None = None,
    shards: int | None = None,
    jobs: int | None = None,
    slurm: SlurmFlags = NO_SLURM,
    nproc: TrialNprocFlag = None,
    plugin: PluginFlag = (),
    json: JsonFlag = False,
) -> int:
    """Write study material about documents, train a model on it, and score its recall.

    Parameters
    ----------
    model
        The learner: a run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id.
    documents
        Text, Markdown, HTML, PDF, Word or JSONL files, folders or globs. Then any changes to the
        recipe, as KEY=VALUE: lora.rank=16.
    out
        The study's folder.
    method
        How to study. Repeat it to compare methods at equal tokens.
    tokens
        Each method's tokens of material, such as 10M. Default: 50 times the documents'.
    quiz
        A file of questions and answers, or of multiple choice. Default: model-written questions.
    general
        General text to mix in against forgetting: a file, folder or glob.
    write_only
        Stop once the material is written.
    writer
        A model, or the URL of an OpenAI-compatible server, whose key is read from OPENAI_API_KEY.
        Default: the learner.
    writer_model
        The server's model. Default: its only one.
    prompts
        A folder of files that replace the built-in prompts.
    max_tokens
        The longest reply. One that reaches it is dropped.
    temperature
        The writer's.
    concurrency
        Requests in flight to a server. Default: 32.
    timeout
        Seconds to wait for a server's reply before asking again. Default: 600.
    shard
        I/N, with --write-only: do the I-th of N shares of the writing, with I from 0.
    shards
        With --write-only --slurm, the number of tasks in the job array. Default: 1.
    jobs
        The most runs at once.
    """
    from treadle.study.report import describe
    from treadle.study.study import Settings, open_study

    load_plugins(plugin)
    overrides = [word for word in documents if _is_override(word)]
    if write_only and (overrides or general or jobs or nproc):
        raise InputError("--write-only trains nothing: drop --general, --jobs, --nproc, KEY=VALUE.")
    if (shard is not None and (slurm.slurm or not write_only)) or (
        shards is not None and not (slurm.slurm and write_only)
    ):
        raise InputError("With --write-only, use --shard I/N here, or --slurm --shards N.")
    if slurm.dry_run and not write_only:
        raise InputError("--dry-run shows the job array of --write-only --slurm.")
    if min(1 if count is None else count for count in (jobs, shards)) < 1:
        raise InputError("--jobs and --shards must be 1 or more.")
    options = slurm.options() if write_only else slurm.trial_options(nproc)
    share = None if shard is None else _share(shard)
    settings = Settings(
        model=model,
        documents=[word for word in documents if word not in overrides],
        out=_absolute(out),
        methods=list(dict.fromkeys(method)),
        tokens=None if tokens is None else _count(tokens),
        quiz=quiz and _absolute(quiz),
        general=general and _absolute(general),
        prompts=prompts and _absolute(prompts),
        writer=writer,
        writer_model=writer_model,
        max_tokens=max_tokens,
        temperature=temperature,
        concurrency=concurrency,
        timeout=timeout,
        overrides=overrides,
    )
    with open_study(settings) as opened:
        if write_only and options:
            job = _array(replace(settings, tokens=opened.tokens), shards or 1, options)
            if not slurm.dry_run:  # The jobs are offline, and a wrong address should not wait.
                opened.begin(opened.writer())
            submit_and_show(job, dry_run=slurm.dry_run, as_json=json)
            return 0
        result = opened.write(share) if write_only else opened.run(jobs, options)
    waiting = "This share is done. The material is saved once the others are."
    show(result, describe(result) if result["complete"] else waiting, as_json=json)
    statuses = [one.get("status") for one in result.get("methods", {}).values()]
    return EXIT_FAILED if "diverged" in statuses else 0


def _array(settings: "Settings", shards: int, options: SlurmOptions) -> Job:
    if options.processes > 1 or options.grace:
        raise InputError("Each shard is one process on one device: drop --nodes and --grace.")

    def place(name: str) -> str:
        return name if is_hub_id(name) else str(_absolute(name))

    names = "tokens quiz prompts writer_model max_tokens temperature concurrency timeout out"
    flags = {name: getattr(settings, name) for name in names.split()}
    flags["writer"] = settings.address or (settings.writer and place(settings.writer))
    arguments = (
        *("study", place(settings.model), *(str(_absolute(one)) for one in settings.documents)),
        *(f"--method={method}" for method in settings.methods),
        *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value),
        *("--write-only", *frozen_plugin_flags()),
    )
    return Job(job_folder(settings.out), arguments, options, shards=shards)


def _is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not os.path.lexists(word)


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


def _count(text: str) -> int:
    try:
        return int(parse_count(text))
    except ValueError as error:
        raise InputError(f"--tokens: {error}.") from error


def _share(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)
    if match is None or int(match[1]) > int(match[2]):
        raise InputError(f"--shard takes I/N, such as 0/8, and not '{text}'.")
    return int(match[1]), int(match[2])
