task: tasks.py:trainer
device: cpu
