"""Other frameworks' objects as a task. Each framework is imported only when it is used."""
