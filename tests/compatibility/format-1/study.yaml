epochs: 8
task: line.py:make_task
ema: 0.9
device: cpu
search:
  budget: 3
  space: {momentum: [0.5, 0.9]}
