"""`lightgbm = "model.txt"` and `xgboost = "model.ubj"`"""

from reweigh.experts.adapters.model import LoadContext, Score
from reweigh.experts.adapters.settings import EstimatorSettings, Name


class LightgbmSettings(EstimatorSettings):
    """A LightGBM model, in LightGBM's own format."""

    lightgbm: Name
    """The file that holds it, written by `save_model`."""

    def load(self, context: LoadContext) -> Score:
        from reweigh.experts.adapters.runtimes import boosters, fitted

        return fitted.scorer(boosters.read_lightgbm(context.model_file(self.lightgbm)), self, context)


class XgboostSettings(EstimatorSettings):
    """An XGBoost model, in XGBoost's own format."""

    xgboost: Name
    """The `.json` or `.ubj` file that holds it, written by `save_model`."""

    def load(self, context: LoadContext) -> Score:
        from reweigh.experts.adapters.runtimes import boosters, fitted

        return fitted.scorer(boosters.read_xgboost(context.model_file(self.xgboost)), self, context)
