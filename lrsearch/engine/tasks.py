"""TRANSITION"""

from lrsearch.engine.jobs import TaskMaker as TaskMaker
