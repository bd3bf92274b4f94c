"""Tool schemas: their dialects, their plain form, and checking values against them."""

from tooltune.schema.checks import violation
from tooltune.schema.closing import closed
from tooltune.schema.dialects import JSON_TYPES, make_tool, normalise, normalise_parameters, types_of

__all__ = ["JSON_TYPES", "closed", "make_tool", "normalise", "normalise_parameters", "types_of", "violation"]
