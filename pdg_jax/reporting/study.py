"""The sections of one run's report, from its result to its details."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from pdg_jax.data.covariates import headings_of, listed
from pdg_jax.data.dataset import Dataset
from pdg_jax.devices.hardware import choose_layout, enable_compilation_cache
from pdg_jax.errors import UserError
from pdg_jax.inference.assessment import open_model
from pdg_jax.inference.earlier_model import load_start
from pdg_jax.inference.results import decision_tables, rules_in_words, score_table
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.pretrained.sources import needs_download
from pdg_jax.pretrained.weights import Weights
from pdg_jax.reporting.analyses import Analysis
from pdg_jax.reporting.drawing import MOST_SETS
from pdg_jax.reporting.mistakes import mistakes
from pdg_jax.reporting.page import Item, Section, left_out, unless_damaged
from pdg_jax.reporting.participants import participant_items
from pdg_jax.reporting.performance import Performance
from pdg_jax.reporting.runs import SOURCE_VALIDATION, ReportedRun
from pdg_jax.reporting.shortcuts import ShortcutPages, measure_shortcuts
from pdg_jax.reporting.single import training_items
from pdg_jax.reporting.subgroups import subgroup_items
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.table import PredictionTable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """A file or data that cannot be read cost only the parts that need them."""

    run: ReportedRun
    # Whether any model may be run.
    analyses: bool

    def sections(self, columns: str = "") -> list[Section]:
        """`columns` are for the subgroups."""
        if not self.run.finished:
            return [Section("Training", list(training_items(self.run)))]
        parts = {
            "Result": [*self._result(), *self.run.results.notes],
            "Images and patients": self._participants(),
            "Discrimination and calibration": unless_damaged(self._performance(), "The figures of the predictions"),
            "Subgroups": self._subgroups(columns),
            "Shortcuts": unless_damaged(self._shortcuts(), "The shortcuts"),
            "Mistakes": self._mistakes(),
            "Details": self._details(),
        }
        return [Section(title, found) for title, items in parts.items() if (found := list(items))]

    def in_brief(self) -> list[Item]:
        """For a finished run among a sweep's."""
        figures = unless_damaged(self._performance(), "The figures of the predictions")
        return [*self._result(), *figures, *self._missing_data(), *self._mistakes(), *self._details()]

    @functools.cached_property
    def _opened(self) -> Dataset | str:
        try:
            return own_dataset(self.run)
        except UserError as error:
            return left_out("The figures that need the images or the model", error)

    @property
    def _dataset(self) -> Dataset | None:
        return None if isinstance(self._opened, str) else self._opened

    def _missing_data(self) -> list[Item]:
        return [self._opened] if isinstance(self._opened, str) else []

    @functools.cached_property
    def _scored(self) -> PredictionTable | None:
        """None where other parts say what is wrong."""
        try:
            return self.run.scored(self._dataset) if self._dataset and self.run.blocks else None
        except UserError:
            return None

    @functools.cached_property
    def _model(self) -> TrainedModel | str | None:
        if not (self.analyses and self._dataset):
            return None
        log.info("Analysing %s.", self.run.folder)
        enable_compilation_cache()
        try:
            return open_model(self.run, self.run.runtime)
        except UserError as error:
            return left_out("The heat maps and the analyses", error)

    def _result(self) -> Iterator[Item]:
        results = self.run.results
        yield from decision_tables(results)
        yield score_table(results)
        yield from rules_in_words(results)

    def _participants(self) -> Iterator[Item]:
        yield from (
            participant_items(self._dataset, bool(self.run.record.folds)) if self._dataset else self._missing_data()
        )

    def _performance(self) -> Iterator[Item]:
        run, sets = self.run, self.run.predictions
        if run.stride > 1:
            yield f"The next figures show one image in {run.stride}."
        elif self._scored is not None and not run.results.targets:
            sets = {SOURCE_VALIDATION: self._scored}
        if len(sets) > MOST_SETS:
            yield f"The figures show the first {MOST_SETS} of the {len(sets):,} targets."
        if sets:
            yield from Performance.of(sets, run.predictor.group_rule).items()

    def _subgroups(self, asked: str) -> Iterator[Item]:
        if asked:
            data = own_dataset(self.run, self.run.with_subgroups(asked))
            yield from subgroup_items(self.run.scored(data), listed(asked), asked=True)
        elif self._scored is not None:
            columns = listed(self.run.settings.data.subgroups) or headings_of(self._scored.rows)
            yield from subgroup_items(self._scored, columns, asked=False)

    def _shortcuts(self) -> Iterator[Item]:
        if self._dataset:
            rows = None if self._scored is None else self._scored.rows["row"].to_numpy()
            layout = choose_layout(self.run.runtime)
            found = measure_shortcuts(self._dataset, self._initial_weights(), self.run.runtime, layout, rows)
            yield from ShortcutPages(self._dataset, self._scored).items(found) if found else ()

    def _initial_weights(self) -> Weights | None:
        """Those that the run started from, which show what it may have learnt to ignore. Nothing is downloaded."""
        model = self.run.settings.model
        try:
            if self.analyses and model.pretrained and not needs_download(model.pretrained):
                return load_start(model, self.run).weights
        except UserError as error:
            left_out("The clusters of similar images", error)
        return None

    def _mistakes(self) -> Iterator[Item]:
        if isinstance(self._model, str):
            yield self._model
        if self._dataset:
            trained = None if isinstance(self._model, str) else self._model
            yield from unless_damaged(mistakes(self.run, self._dataset, trained), "The galleries of mistakes")

    def _details(self) -> Iterator[Item]:
        yield from training_items(self.run)
        if self._dataset and isinstance(self._model, TrainedModel):
            items = Analysis(self.run, self._dataset, self._model).items()
            yield from unless_damaged(items, "The figures that need the images or the model")
