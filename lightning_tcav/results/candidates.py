"""What a discovery holds and says. It needs no torch, unlike the `Discovery` that can also make concepts of it."""

from dataclasses import dataclass

import pandas as pd

from lightning_tcav.results import display, findings, names

PRESENT = 0.5  # An example has a candidate if its strength is above this.


@dataclass(frozen=True, eq=False, repr=False)
class Candidates:
    strengths: pd.DataFrame
    spread: pd.DataFrame
    examples: pd.DataFrame

    @property
    def statements(self) -> dict[str, str]:
        """A sentence on each candidate."""
        has = self.strengths > PRESENT
        return {name: findings.candidate_statement(name, has[name], self.spread[name]) for name in self.strengths}

    def __repr__(self) -> str:
        texts = [*self.statements.values(), findings.CANDIDATE_ADVICE] if self.statements else [findings.NO_CANDIDATES]
        return "\n".join(line for text in texts for line in names.wrapped(text, display.COLUMNS))
