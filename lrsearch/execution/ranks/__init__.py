"""Each branch trained by all the processes of a torchrun, with DistributedDataParallel."""
