"""The decisions of a search. Nothing here sees a tensor."""
