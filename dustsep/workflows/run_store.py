"""Opening a run's store on rank 0, and telling the other ranks what was found there."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dustsep.results.leftovers import CHECKPOINTS
from dustsep.results.memory import MemoryStore
from dustsep.results.run_folder import new_folder, writing
from dustsep.results.store import Store
from dustsep.sky.prepared import PreparedDataset
from dustsep.workflows.config import RunConfig
from dustsep.workflows.context import Context
from dustsep.workflows.inputs import checksums, resolved


@dataclass(frozen=True)
class Run:
    """A run's folder and its store."""

    folder: Path
    is_complete: bool  # already, so that there is nothing to do
    store: Store  # on any rank but 0, one in memory that nothing reads

    @property
    def checkpoints(self) -> Path:
        """Where finished jobs are kept until the run is complete."""
        return self.folder / CHECKPOINTS


@contextmanager
def run_store(
    config: RunConfig, dataset: PreparedDataset, context: Context, notes: Sequence[str] = ()
) -> Iterator[Run]:
    """The result is marked complete when the block ends, or failed if it raises."""
    store = None

    def begin() -> tuple[Path, bool]:
        nonlocal store
        folder = config.folder or new_folder()
        inputs = dataset.checksums | checksums(config.mask_files()) | config.law_checksums()
        record = writing(
            folder,
            config.recorded,
            inputs,
            [*resolved(config)[1], *dataset.notes, *notes],
            context.say,
        )
        store = stack.enter_context(record)
        if store is None:
            context.say(f"{folder} already holds this run, complete.")
        return folder, store is None

    with ExitStack() as stack:
        yield Run(*context.world.from_root(begin), store or MemoryStore())
