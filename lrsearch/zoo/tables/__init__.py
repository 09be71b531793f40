"""Tables: from the files that people really have to rows of numbers."""
