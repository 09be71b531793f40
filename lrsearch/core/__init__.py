"""Plain records and the few protocols that the other packages meet through."""
