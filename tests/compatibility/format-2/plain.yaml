epochs: 6
task: tasks.py:plain
device: cpu
