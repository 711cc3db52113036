"""The kinds of model. A new one is a `ModelSpec` in a file of its own, listed here and in `recipe.Kind`."""

from linfold.core.models.anomaly import AnomalySpec
from linfold.core.models.discriminant import DiscriminantSpec
from linfold.core.models.glm import GLMSpec, LogisticSpec
from linfold.core.models.linear import LinearSpec, LogLinearSpec
from linfold.core.models.spec import ModelSpec
from linfold.core.recipe import Kind

MODELS: dict[Kind, ModelSpec] = {
    spec.name: spec() for spec in (LinearSpec, LogLinearSpec, GLMSpec, LogisticSpec, DiscriminantSpec, AnomalySpec)
}
