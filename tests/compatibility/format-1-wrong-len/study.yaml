epochs: 2
task: stream.py:make_task
device: cpu
search: {strategy: greedy, gammas: [1]}
