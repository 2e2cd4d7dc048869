"""What `train`, `compare`, `sweep` and `export` return. Each field is a key of `result.json`.

A field that not every run has, or that an earlier version did not write, has a default.
"""

from typing import Any, Self

from pydantic import Field

from ..core.progress import report_result
from ..storage.run import Record, RunResult


class BlockSize(Record):
    """One block of the encoder, which tracks one task machine."""

    experts: list[str]
    """The experts whose tasks it holds."""
    tasks: int
    """How many tasks it tells apart."""
    remembers: list[str] = Field(default=[])
    """For a block of registers, what each one holds, such as "the observation 32 steps ago"."""


class ExpertScore(Record):
    """How well the encoder agrees with one expert's held-out batch."""

    name: str
    """The expert's name."""
    steps: int
    """How many steps the expert judged."""
    groups: int
    """How many groups those steps fell into. With under two, the scores below are None."""
    history_conflicts: int
    """Steps at which equal histories got different groups."""
    step_conflicts: int
    """Steps at which the next group does not follow from the group and the observation."""
    verdict: str | None = None
    """Such as "agrees", "merges tasks" or "discounted". docs/experts.md lists them."""
    accuracy: float | None
    """The share of steps that agree, under the best matching of tasks to groups."""
    balanced: float | None
    """The same share, with every group weighing alike."""
    skill: float | None = None
    """From 0, for always naming the commonest group, to 1."""


class ExpertFault(Record):
    """Something that went wrong with an expert, which the job survived."""

    expert: str
    """The expert's name."""
    event: str
    """What was done about it: "restarted", "skipped" or "dropped"."""


class PolicyScore(Record):
    """How a policy did on fresh episodes."""

    mean_return: float | None = Field(None, validation_alias="return", serialization_alias="return")
    """The mean undiscounted return. Its key is "return"."""
    share_of_optimum: float | None = None
    """That return over the optimum, if the optimum is known and positive."""
    task_switches: float | None = None
    """How often the task changed in an episode."""

    @classmethod
    def of(cls, mean_return: float, task_switches: float, optimum: float | None) -> Self:
        share = mean_return / optimum if optimum and optimum > 0 else None
        return cls(mean_return=mean_return, share_of_optimum=share, task_switches=task_switches)

    def describe(self, label: str, optimum: float | None) -> str:
        """Return the score as one line for the terminal."""
        line = f"{label}: return {self.mean_return:.4g}"
        line += "" if optimum is None else f", optimum {optimum:.4g}"
        line += "" if self.share_of_optimum is None else f" ({self.share_of_optimum:.1%})"
        return f"{line}, {self.task_switches:.1f} task switches per episode"


class AgentResult(RunResult):
    """What `train`, `compare` and `sweep` all say about the encoder and the experts."""

    env: str
    """The environment's name."""
    seed: int
    """The job's seed."""
    max_episode_steps: int
    """Where episodes were cut."""
    trainer: str | None
    """How the encoder learned. None if it was reused and gained no block."""
    tasks: int
    """How many tasks the encoder tells apart. With several blocks, it is their product."""
    blocks: list[BlockSize] = Field(default=[])
    """The encoder's blocks."""
    needs_memory: bool = True
    """False if no memory helped to predict the reward, so that the encoder has a single task."""
    unexplained_rewards: bool = False
    """True if neither the observation nor that memory accounts for some observed rewards."""
    uses_actions: bool
    """Whether the encoder reads the previous action."""
    task_accuracy: float | None
    """The lowest held-out accuracy among the experts, with every task weighing alike."""
    separated: bool | None
    """Whether the encoder separates the tasks of all those experts."""
    runners: int = 0
    """How many Ray actors stepped the environment."""
    experts: list[ExpertScore]
    """The agreement with each expert."""
    discounted: list[str] = Field(default=[])
    """The experts that no task machine predicts, and that therefore trained nothing."""
    faults: list[ExpertFault] = Field(default=[])
    """The experts' failures."""
    optimum: float | None
    """The best possible mean return, if it is known."""

    def summary(self) -> list[str]:
        """Return the lines that the command prints."""
        if not self.needs_memory:
            outcome = "was found" if self.unexplained_rewards else "is needed"
            return [f"Encoder: no memory {outcome}, so the policy reads the bare observation"]
        accuracy = self.task_accuracy
        tested = "not tested" if accuracy is None else f"{accuracy:.1%} held-out task accuracy"
        tasks = " x ".join(str(block.tasks) for block in self.blocks) or self.tasks
        memories = [f"It remembers {what}" for block in self.blocks for what in block.remembers]
        return [f"Encoder: {tasks} tasks, {tested}", *memories]

    def announce(self) -> Self:
        """Log the summary and the report's path as the command's result."""
        for line in [*self.summary(), f"Report: {self.report.resolve()}"]:
            report_result(line)
        return self


class TrainResult(PolicyScore, AgentResult):
    """What `train` returns. With `policy='none'`, the fields about the policy are None."""

    policy: str
    """The name of the policy learner."""
    reward_of: str | None = None
    """The expert whose reward the policy earns. None stands for the environment's own."""
    return_standard_error: float | None = None
    """The standard error of `mean_return`."""
    test_episodes: int | None = None
    """How many episodes that mean is over."""
    policy_steps: int | None = None
    """The environment steps on which the policy was trained or planned."""
    improved: bool | None = None
    """Not for a plan: whether training beat the worse of random play and the untrained network."""
    counterfactuals: bool | None = None
    """DQN and SAC: whether steps were replayed under other tasks, to the end of the training."""
    survey_steps: int | None = None
    """Not for a plan: the steps of any systematic exploration before the training."""
    recalled_steps: int | None = None
    """Plan only: the steps that were taken over from the run of `encoder=`."""

    def summary(self) -> list[str]:
        label = "Plan" if self.policy == "plan" else self.policy.upper()
        policy = [] if self.mean_return is None else [self.describe(label, self.optimum)]
        return [*super().summary(), *policy]


class ArmScore(PolicyScore):
    """One arm of a comparison. The return and the task switches are medians over its seeds."""

    label: str
    """What the report calls the arm."""
    returns: list[float]
    """Each seed's mean return."""
    untrained_return: float
    """The median return before any training."""


class CompareResult(AgentResult):
    """What `compare` returns."""

    policy_steps: int
    """Every training's budget of environment steps."""
    test_episodes: int
    """How many fresh episodes each trained policy played."""
    arms: dict[str, ArmScore]
    """The arms "state", "embedding", "true_task" (where it applies) and "recurrent"."""
    notes: list[str]
    """Why an arm was skipped."""

    def summary(self) -> list[str]:
        arms = [arm.describe(arm.label, self.optimum) for arm in self.arms.values()]
        return [*super().summary(), *arms]


class TrialScore(Record):
    """One trial of a sweep, at the last rung that it reached."""

    trial: int
    """Its number, in the order of starting."""
    settings: dict[str, Any]
    """Its value for each swept option."""
    score: float
    """Its agreement, or the return of its DQN."""
    agreement: float
    """Its agreement with the experts, with every group weighing alike."""
    rounds: int
    """How many rounds it trained."""
    stopped: bool
    """Whether it was stopped early for lagging behind."""


class SweepResult(TrainResult):
    """What `sweep` returns. The fields of `TrainResult` describe the best trial."""

    scored_by: str
    """What the trials were ranked by: "agreement" or "return"."""
    space: dict[str, list[Any]]
    """The values to try, by the option's dotted name."""
    best: dict[str, Any]
    """The best trial's values."""
    trials: list[TrialScore]
    """All trials, the best first."""

    def summary(self) -> list[str]:
        best = ", ".join(f"{name} = {value}" for name, value in self.best.items())
        return [f"Best of {len(self.trials)} trials: {best}", *super().summary()]


class ExportResult(RunResult):
    """What `export` returns."""

    expert: str
    """The expert whose block was copied."""
    tasks: int
    """How many tasks that block tells apart."""
