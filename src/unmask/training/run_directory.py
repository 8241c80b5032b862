"""Where a run saves its checkpoints, and when it replaces the model that `--overwrite` found."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.serialization import model_directory, transaction
from unmask.serialization.model_card import has_edited_card
from unmask.training.checkpoint import CHECKPOINT, read_state
from unmask.training.report import METRICS, PLOT

log = logging.getLogger(__name__)

PENDING_DIRECTORY = ".pending"


@dataclass
class RunDirectory:
    """A pending run saves to a subdirectory, so the previous model in `output_directory` is unchanged."""

    output_directory: Path
    is_pending: bool = False

    @property
    def path(self) -> Path:
        """The model directory that holds this run's latest checkpoint."""
        if self.is_pending:
            return self.output_directory / PENDING_DIRECTORY
        return self.output_directory

    @contextmanager
    def write_files(self, card: bytes | None = None) -> Iterator[Path]:
        """Yield the staging directory of one atomic save.

        A generated card describes the previous weights, so it is deleted or replaced by `card`. An edited one stays.
        """
        deleted_names = self._list_generated_card()
        with transaction.write_files(self.path, deleted_names) as staging_directory:
            if card and model_directory.CARD in deleted_names:
                (staging_directory / model_directory.CARD).write_bytes(card)
            yield staging_directory

    def complete_commits(self) -> None:
        transaction.complete_commit(self.output_directory)
        transaction.complete_commit(self.path)

    def replace_previous_model(self) -> None:
        """Atomically replace the model in `output_directory` with the pending run's. The caller clears `is_pending`."""
        self.complete_commits()
        deleted_names = [
            *model_directory.list_model_files(self.output_directory),
            *self._list_generated_card(),
            CHECKPOINT,
            METRICS,
            PLOT,
        ]
        transaction.commit_files(self.path, self.output_directory, deleted_names)

    def reject_user_config(self) -> None:
        """Raise if `output_directory` has a config.json of the user's, which a pretrained model's would replace."""
        path = transaction.resolve_file(self.output_directory, model_directory.HF_CONFIG)
        if path.exists() and path.name not in model_directory.list_model_files(self.output_directory):
            raise UnmaskError(f"The new model would replace {path}, which is not part of the old one. Move it.")

    def delete_pending_run(self) -> None:
        transaction.delete_subdirectory(self.output_directory / PENDING_DIRECTORY)

    @contextmanager
    def handle_early_exit(self) -> Iterator[None]:
        """If a pending run stops, report that the previous model remains. Delete the run if it saved no step."""
        try:
            yield
        except BaseException:
            if self.is_pending and model_directory.has_manifest(self.path):
                if read_state(self.path).step == 0:
                    self.delete_pending_run()
                    log.warning("%s still holds the previous model.", self.output_directory)
                else:
                    log.warning(
                        "%s still holds the previous model. The new run is in %s; --overwrite --resume continues it.",
                        self.output_directory,
                        self.path,
                    )
            raise

    def _list_generated_card(self) -> list[str]:
        return [] if has_edited_card(self.output_directory) else [model_directory.CARD]


def list_resumable_runs(output_directory: Path, overwrite: bool) -> list[RunDirectory]:
    """Return the runs in `output_directory`. With `overwrite`, the one that would replace the other is first."""
    runs = [
        RunDirectory(output_directory, is_pending=overwrite),
        RunDirectory(output_directory, is_pending=not overwrite),
    ]
    return [run for run in runs if model_directory.has_manifest(run.path)]
