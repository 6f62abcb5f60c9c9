"""A plain weighted mean of six scores, as a runtime for Seldon's MLServer. It learns and records nothing."""

from mlserver import MLModel
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput


class WeightedMean(MLModel):
    async def load(self) -> bool:
        self._weights = self.settings.parameters.extra["weights"]
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        mean = sum(weight * score for weight, score in zip(self._weights, payload.inputs[0].data, strict=True))
        output = ResponseOutput(name="prediction", shape=[1], datatype="FP64", data=[mean])
        return InferenceResponse(model_name=self.name, id=payload.id, outputs=[output])
