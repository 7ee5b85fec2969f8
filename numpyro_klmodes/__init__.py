from ._audit import audit
from ._fit import fit
from ._nuts_reference import nuts_reference
from . import models
