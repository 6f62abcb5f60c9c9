"""Which kinds of expert there are.

To add one, write a subclass of `ModelSettings` in a file of this folder, and name it in `_CLASSES` under the key that
selects it. Docstrings become its entry in the config reference. This is a whole kind:

    class ConstantSettings(ModelSettings):
        '''Gives the same answer to every event.'''

        constant: float
        '''The answer.'''

        def load(self, context: LoadContext) -> Score:
            return lambda events: [self.constant] * len(events)
"""

from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny, ValidationError

from reweigh.experts.adapters.settings import ExpertSettings

_CLASSES = {
    "field": "field:FieldSettings",
    "python": "python:PythonSettings",
    "sklearn": "scikit:SklearnSettings",
    "lightgbm": "boosters:LightgbmSettings",
    "xgboost": "boosters:XgboostSettings",
    "mlflow": "mlflow:MlflowSettings",
    "onnx": "onnx:OnnxSettings",
    "http": "http:HttpSettings",
    "topic": "topic:TopicSettings",
}
KINDS: dict[str, type[ExpertSettings]] = {key: resolve_name(f"{__package__}.{name}") for key, name in _CLASSES.items()}
ALL_KEYS = {key: field for kind in KINDS.values() for key, field in kind.model_fields.items()}


def expert_settings(table: Any) -> ExpertSettings:
    """Read an `[experts.NAME]` table as the kind whose key it holds."""
    if isinstance(table, ExpertSettings):
        return table
    if not isinstance(table, dict):
        raise ValueError('an expert is a table with a key that says where its answers come from, as in field = "score"')
    for key in table:
        if key not in ALL_KEYS:
            raise ValidationError.from_exception_data(
                "expert", [{"type": "extra_forbidden", "loc": (key,), "input": ""}]
            )
    found = [key for key in KINDS if key in table]
    if len(found) != 1:
        raise ValueError(f"give exactly one of {', '.join(KINDS)}" + (f", not {' and '.join(found)}" if found else ""))
    kind = KINDS[found[0]]
    for key in table:
        if key not in kind.model_fields:
            owners = [name for name, other in KINDS.items() if key in other.model_fields]
            raise ValueError(f"{key} is only for {', '.join(owners)} experts; remove it")
    return kind.model_validate(table)


AnyExpert = Annotated[SerializeAsAny[ExpertSettings], BeforeValidator(expert_settings)]
"""The type of an `[experts.NAME]` table in a config."""
