epochs: 6
task: tasks.py:plain
device: cpu
search:
  budget: 3
  space: {task.width: [2, 3, 4]}
