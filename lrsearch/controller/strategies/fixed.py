"""No search: one branch, with the task's own values or those of a given schedule."""

from lrsearch.controller.strategies.base import Strategy


class Fixed(Strategy):
    forks = False


STRATEGY = Fixed
