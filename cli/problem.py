"""The commands that take an environment and its experts."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Option

from .options import Address, ConfigFile, Out, Overwrite, Resume, Seed

Env = Annotated[
    str | None,
    Option(
        "--env",
        metavar="ENV",
        help="A Gymnasium id or module:factory. Default: the reference grid.",
    ),
]
Experts = Annotated[
    list[str] | None,
    Option(
        "--expert",
        metavar="EXPERT",
        help="module:name[@RESOURCE], or a folder that judge wrote. Repeat it for more.",
    ),
]
Trainer = Annotated[
    str | None,
    Option(
        metavar="match|triplet|em",
        help="How the encoder learns. Default: match, or triplet in a sweep.",
    ),
]
EncoderRun = Annotated[Path | None, Option(metavar="RUN", help="Reuse this run's encoder.")]
RewardOf = Annotated[
    str | None, Option(metavar="EXPERT", help="Earn this expert's reward, not the environment's.")
]
Policy = Annotated[
    str | None,
    Option(
        metavar="dqn|plan|none",
        help="With none, only the encoder. Default: dqn, or none in a sweep.",
    ),
]


def problem_command(name: str) -> Callable[..., None]:
    """These commands take the same options, and differ only in their job."""

    def command(
        out: Out,
        env: Env = None,
        expert: Experts = None,
        trainer: Trainer = None,
        encoder: EncoderRun = None,
        reward_of: RewardOf = None,
        policy: Policy = None,
        seed: Seed = None,
        config: ConfigFile = None,
        address: Address = None,
        overwrite: Overwrite = False,
        resume: Resume = False,
    ) -> None:
        from ..envs.deadline import exit_when_stuck

        exit_when_stuck()
        job = import_module(f"..jobs.{name}", __package__)
        run = getattr(job, name)(
            out=out,
            env=env,
            expert=expert,
            trainer=trainer,
            encoder=encoder,
            reward_of=reward_of,
            policy=policy,
            seed=seed,
            config=config,
            address=address,
            overwrite=overwrite,
            resume=resume,
        )
        print(*job.summary(run.figures), f"Report: {run.report.resolve()}", sep="\n")

    return command
