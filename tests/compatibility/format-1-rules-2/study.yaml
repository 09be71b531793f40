epochs: 6
task: line.py:make_task
device: cpu
search:
  budget: 3
  space: {task.width: [2, 4]}
