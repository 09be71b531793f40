"""Tables, figures and the report of a run. Importing it does not import torch."""
