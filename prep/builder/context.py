"""What the steps of one build share, and the workers that they use."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from prep.builder.execution import Execution
from prep.builder.plan.identity import DatasetSettings, RowOrigin
from prep.builder.plan.stored import FOLDER, Plan
from prep.builder.plan.tasks import MediaTask
from prep.builder.runner import Outcomes, Runner, TaskSettings
from prep.builder.sweep import Sweep
from prep.engines.engine import Engine
from prep.manifest.manifest import Manifest
from prep.progress import Progress
from prep.recipe import Recipe
from prep.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Context:
    manifest: Manifest
    settings: DatasetSettings
    video_frames: int  # what a sample gets if the media moves, and the recipe does not say
    command: str
    tokenizer: Tokenizer
    execution: Execution
    engine: Engine
    progress: Progress
    scratch: str = ""  # a folder that goes when the build ends

    def task_settings(self, recipe: Recipe) -> TaskSettings:
        return TaskSettings(recipe, self.tokenizer, self.settings.decoder, self.settings.device)

    def runner(self, recipe: Recipe, recheck: bool = False) -> Runner:
        fetching = {"scratch": self.scratch, "given": self.manifest.given, "recheck": recheck}
        return Runner(self.engine, self.task_settings(recipe), self.execution, **fetching)

    def sweep(self, runner: Runner, recipe: Recipe, plan: Plan, number: int, source: RowOrigin) -> Sweep:
        """For planning `number`. Held samples outlast a killed build, except those of a remote dataset."""
        name = "held-{}-of-{}.sqlite".format(*self.execution.own_part)
        path = f"{self.scratch}/{name}" if plan.store.remote else plan.store.url(f"{FOLDER}/{name}")
        chosen = self.settings.model_copy(update={"recipe": recipe})
        return Sweep(runner, recipe, path, f"{number} {chosen.model_dump_json()} {source.model_dump_json()}")

    def passing_sweep(self, runner: Runner, recipe: Recipe) -> Sweep:
        """One that keeps nothing for later."""
        return Sweep(runner, recipe, f"{self.scratch}/held-{os.urandom(4).hex()}", "")

    @contextmanager
    def ask(self, recipe: Recipe, tasks: Callable[[], Iterable[MediaTask]]) -> Iterator[Outcomes]:
        """The outcomes of tasks that are in no plan."""
        with closing(self.runner(recipe)) as runner, closing(self.passing_sweep(runner, recipe)) as sweep:
            sweep.read(tasks(), self.progress)
            with self.progress.stage("Comparing", "files") as stage, closing(sweep.run(tasks())) as outcomes:
                yield stage.counting(outcomes)  # type: ignore[misc]
