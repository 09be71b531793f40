"""Each branch trained by all the processes of a torchrun, with DistributedDataParallel."""

from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.execution.ranks.rank_batches import is_sharded
from lrsearch.execution.ranks.rank_executor import RankExecutor
