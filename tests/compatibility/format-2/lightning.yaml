epochs: 4
task: tasks.py:lightning
device: cpu
