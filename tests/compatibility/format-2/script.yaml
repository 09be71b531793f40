command: [python, train.py]
steps: 600
