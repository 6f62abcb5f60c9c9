"""`sklearn = "forest.skops"`"""

from reweigh.experts.adapters.model import LoadContext, Score
from reweigh.experts.adapters.settings import Name, PickleSettings
from reweigh.experts.usercode import make_importable


class SklearnSettings(PickleSettings):
    """A fitted scikit-learn model."""

    sklearn: Name
    """The file that holds it, written by skops."""

    def load(self, context: LoadContext) -> Score:
        from reweigh.experts.adapters.runtimes import fitted, scikit

        path = context.model_file(self.sklearn)
        make_importable(context.folder)  # a pipeline may hold the user's own classes
        return fitted.scorer(scikit.read_file(path, self), self, context)
