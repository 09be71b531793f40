"""The decisions of a search. Nothing here sees a tensor.

`Controller.next_round` picks a `Stage` (see `planning.py`), and a `RoundState` plays it.
"""

from lrsearch.controller.controller import Controller
from lrsearch.controller.parts import Parts
from lrsearch.controller.round_state import RoundState
from lrsearch.controller.screening import is_worth_screening
from lrsearch.controller.space import Space
