"""`sklearn = "forest.skops"`"""

from reweigh.experts.adapters.model import LoadContext, Score
from reweigh.experts.adapters.settings import ClassifierSettings, Name


class SklearnSettings(ClassifierSettings):
    """A fitted scikit-learn model."""

    sklearn: Name
    """The file that holds it, written by skops."""
    trust_types: tuple[str, ...] = ()
    """Types that skops may load beside those it trusts itself."""
    trust_pickle: bool = False
    """Allow a pickle or joblib file. Loading one runs whatever code it holds."""

    def load(self, context: LoadContext) -> Score:
        from reweigh.experts.adapters.runtimes import scikit

        return scikit.load(self, context)
