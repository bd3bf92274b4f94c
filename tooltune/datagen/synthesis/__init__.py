"""`tooltune generate`: traces for a set of tools. The calls are planned first, and a teacher then finds the words."""
