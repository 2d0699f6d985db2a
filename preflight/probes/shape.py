"""The sizes of the model's tensors."""

from preflight.core.plugins import probe
from preflight.facts.model import Model
from preflight.facts.shape import Shape
from preflight.model.shape import shape_of


@probe(portable=True)
def shape(model: Model) -> Shape:
    return shape_of(model)
