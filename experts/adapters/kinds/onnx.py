"""`onnx = "trees.onnx"`"""

from reweigh.experts.adapters.model import LoadContext, Score
from reweigh.experts.adapters.settings import ClassifierSettings, Name


class OnnxSettings(ClassifierSettings):
    """An ONNX model."""

    onnx: Name
    """The file that holds it."""
    output: Name | None = None
    """The output that holds the answers. By default the model's last."""

    def load(self, context: LoadContext) -> Score:
        from reweigh.experts.adapters.runtimes import onnx

        return onnx.load(self, context)
