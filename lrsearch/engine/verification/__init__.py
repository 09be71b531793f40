"""`verify`: the found schedule against the user's own recipe, trained on the same new seeds."""

from lrsearch.engine.verification.baselines import Baseline
from lrsearch.engine.verification.verifier import Verifier
